"""The stand-in for a tensor that depends on the model's inputs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from stillgraph.exporters._capture import numbers, oracle, redirect, subscripts, views
from stillgraph.exporters._capture.views import Storage
from stillgraph.exporters._torch_private import NO_TORCH_FUNCTION, wrapper_tensor
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node
from stillgraph.rewrites._sites import Unsupported

aten: Any = torch.ops.aten


class Traced(torch.Tensor):
    memory: Storage
    chain: Node
    _read: tuple[Node, Node] | None

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def over(memory: Storage, chain: Node, device: torch.device) -> Traced:
        shape = [numbers.number_of(size) for size in chain.shape]
        tensor = wrapper_tensor(Traced, shape, chain.dtype, device)
        tensor.memory, tensor.chain, tensor._read = memory, chain, None
        return tensor

    @staticmethod
    def holding(value: Node, device: torch.device, layout: tuple[int, ...] | None = None) -> Traced:
        memory = Storage(value, layout)
        return Traced.over(memory, views.hole(memory), device)

    @property
    def node(self) -> Node:
        if self._read is None or self._read[0] is not self.memory.value:
            self._read = self.memory.value, views.read(self.chain, self.memory.value)
        return self._read[1]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("This tensor was made during an export, and has no data outside it or in another thread.")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size([numbers.number_of(size) for size in self.chain.shape])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        with oracle.building():
            return numbers.number_of(sizes.product(self.chain.shape))

    nelement = numel

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        with oracle.building():
            return views.shadow(self.chain, self.memory).is_contiguous(memory_format=memory_format)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return aten.contiguous.default(self, memory_format=memory_format)

    def __getitem__(self, key: Any) -> Any:
        return subscripts.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts.put(self, key, value)

    def __len__(self) -> int:
        if not self.chain.shape:
            raise TypeError("len() of a 0-d tensor")
        if isinstance(self.chain.shape[0], Node):
            redirect.request()
        return int(self.shape[0].__index__())

    def __iter__(self) -> Iterator[Any]:
        if not self.chain.shape:
            raise TypeError("iteration over a 0-d tensor")
        return self._rows()

    def _rows(self) -> Iterator[Any]:
        with oracle.building():
            mask, places = subscripts.listed_positions(self.node)
        if mask is not None:  # one question for each position, and its answer is a plain number
            for place in places:
                with oracle.building():
                    present = oracle.decide(ops.pick(mask, 0, place))
                if present:
                    yield torch.full(self.shape[1:], place, device=self.device)
            return
        for row in itertools.count():
            with oracle.building():
                if not oracle.decide(sizes.less(row, self.chain.shape[0])):
                    return
            yield self[row]

    def item(self) -> Any:
        number = aten._local_scalar_dense.default(self)  # torch hands back its own, plain class
        return numbers.number_of(numbers.value_of(number)) if isinstance(number, numbers.SYMBOLIC) else number

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.chain.shape else self.item()

    def __bool__(self) -> bool:
        return bool(aten.is_nonzero.default(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.chain.is_float or any(size != 1 for size in self.chain.shape):
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return operator.index(self.long().item())  # type: ignore[arg-type]

    def numpy(self, *_: Any, **__: Any) -> Any:
        with oracle.building():
            if self.node.is_constant:
                return self.node.value.numpy().copy()
        raise Unsupported(
            "This tensor leaves torch for NumPy, where no export can follow it.",
            "Write these lines with torch's functions, or replace the function with a hook that does.",
        )

    __array__ = __dlpack__ = numpy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(<depends on the data>, size={tuple(self.shape)}, dtype={self.chain.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)
