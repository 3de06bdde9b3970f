"""The stand-in for a complex tensor: two real ones, which are views of one storage as in eager."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._python.callers import HiddenState
from stillgraph._torch.private import NO_TORCH_FUNCTION, wrapper_tensor
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values import numbers, subscripts
from stillgraph.exporters.from_torch.values.stand_ins import StandIn, apparent_class
from stillgraph.exporters.from_torch.values.tensor import Traced, TracedClass
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.complex_numbers import Parts
from stillgraph.rewrites.ir import sizes


class TracedComplex(torch.Tensor, StandIn, metaclass=TracedClass):  # type: ignore[metaclass]
    """A complex tensor without data."""

    __slots__ = ("parts",)
    parts: Parts

    plain = torch.Tensor
    __class__ = apparent_class
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def of(real: Traced, imag: Traced) -> TracedComplex:
        with oracle.building():
            shape = real.stands_for.chain.shape
            strides = [numbers.number_of(sizes.product(shape[axis + 1 :])) for axis in range(len(shape))]
            tensor = wrapper_tensor(TracedComplex, real.shape, real.dtype.to_complex(), real.device, strides)
        tensor.parts = Parts(real, imag)
        return tensor

    def held_items(self) -> NoReturn:
        raise HiddenState("the model holds a complex tensor")

    def describe_in(self, state: object) -> NoReturn:
        self.held_items()

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        Traced.__torch_dispatch__()

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.parts.real.shape

    def size(self, dim: int | None = None) -> Any:
        return self.parts.real.size(dim)

    def numel(self) -> Any:
        return self.parts.real.numel()

    def __len__(self) -> int:
        return len(self.parts.real)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return torch.ops.aten.contiguous.default(self, memory_format=memory_format)

    @entry
    def __getitem__(self, key: Any) -> Any:
        return subscripts.get(self, key)

    @entry
    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts.put(self, key, value)

    @entry
    def _only_operators(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(
            "This asks a complex tensor for its values or its memory, and a graph has only its parts.",
            "Use torch.view_as_real() or its `real` and `imag` here.",
        )

    item = tolist = numpy = stride = is_contiguous = is_conj = data_ptr = storage_offset = _only_operators
    __array__ = __complex__ = __deepcopy__ = __copy__ = __reduce_ex__ = __format__ = _only_operators
    __repr__ = _only_operators  # type: ignore[assignment]


TracedComplex.__module__, TracedComplex.__qualname__ = torch.Tensor.__module__, torch.Tensor.__qualname__
