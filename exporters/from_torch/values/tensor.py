"""The stand-in for a tensor that depends on the model's inputs."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._python.frames import is_called_by, is_looped_over
from stillgraph._torch.private import NO_TORCH_FUNCTION, READ_SCALAR, TensorMeta, adopt_sizes, wrapper_tensor
from stillgraph.exporters.from_torch.control import entries, redirect, text
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values import layouts, numbers, subscripts, views
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import (
    Disguised,
    StandIn,
    StateBuilder,
    apparent_class,
    is_data_array,
    undisguised,
)
from stillgraph.exporters.from_torch.values.strides import strides_of
from stillgraph.exporters.from_torch.values.views import Layout, Storage, View
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node

aten: Any = torch.ops.aten


class TracedClass(Disguised, TensorMeta):  # type: ignore[misc]
    """The metaclass of the stand-ins for tensors."""


class Traced(torch.Tensor, StandIn, metaclass=TracedClass):  # type: ignore[metaclass]
    """A tensor without data, which stands for a view of a node."""

    __slots__ = ("stands_for",)  # its `__dict__` is the model's
    stands_for: View

    plain = torch.Tensor
    __class__ = apparent_class
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def over(memory: Storage, chain: Node, device: torch.device, kind: type[Traced] | None = None) -> Traced:
        with contextlib.nullcontext() if chain.is_static else oracle.building():
            strides = [sizes.product(chain.shape[axis + 1 :]) for axis in range(chain.rank)]
            shape, strides = (list(map(numbers.number_of, values)) for values in (chain.shape, strides))
            tensor = wrapper_tensor(kind or Traced, shape, chain.dtype, device, strides)
        tensor.stands_for = View(memory, chain)
        return tensor

    @staticmethod
    def holding(value: Node, device: torch.device, layout: Layout = None) -> Traced:
        memory = Storage(value, layout)
        return Traced.over(memory, views.hole(memory), device)

    def become(self, other: Traced) -> None:
        adopt_sizes(self, other)
        self.stands_for = View(other.stands_for.memory, other.stands_for.chain)

    def saved(self) -> Callable[[], None]:
        """Gives a function that makes it stand for what it does now, with its memory as it is now."""
        view, memory = self.stands_for, vars(self.stands_for.memory).copy()

        def undo() -> None:
            vars(view.memory).update(memory)
            if self.stands_for is not view:
                Traced.become(self, Traced.over(view.memory, view.chain, self.device))

        return undo

    def describe_alone_in(self, state: StateBuilder) -> bool:
        """For the only tensor on its memory. Tells whether it has a description of its own."""
        return False

    def length_from_data(self) -> Any:
        return self.shape[0] if self.stands_for.chain.shape else None

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("This tensor was made during an export, and has no data outside it or in another thread.")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size([numbers.number_of(size) for size in self.stands_for.chain.shape])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        with oracle.building():
            return numbers.number_of(sizes.product(self.stands_for.chain.shape))

    nelement = numel

    @property
    def nbytes(self) -> Any:  # type: ignore[override]
        return self.numel() * self.element_size()

    @entry
    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        with oracle.building():
            if self._shadow().is_contiguous(memory_format=memory_format):
                return True
            # An axis of one entry may have any stride, and a tensor of none is contiguous anyway.
            shape = self.stands_for.chain.shape
            if oracle.decide(sizes.equal(sizes.product(shape), 0)):
                return True
            single = {size for size in shape if isinstance(size, Node) and oracle.decide(sizes.equal(size, 1))}
            tensor = layouts.shadow(self.stands_for, lambda own: layouts.large([1 if n in single else n for n in own]))
            return tensor.is_contiguous(memory_format=memory_format)

    def _shadow(self) -> torch.Tensor:
        if self.stands_for.memory.layout == "unknown":
            raise Unsupported("The model asks for this tensor's layout in memory, which is not known here.")
        return layouts.shadow(self.stands_for)

    @entry
    def stride(self, dim: int | None = None) -> Any:
        with oracle.building():
            view = self.stands_for
            if view.chain.is_static and view.memory.value.is_static:
                strides: tuple[Any, ...] = self._shadow().stride()
            elif (found := strides_of(view)) is not None:
                strides = tuple(map(numbers.number_of, found))
            else:
                raise Unsupported("The model asks for strides that depend on the data.", "Call contiguous() first.")
        return strides if dim is None else strides[dim]

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return aten.contiguous.default(self, memory_format=memory_format)

    @entry
    def __getitem__(self, key: Any) -> Any:
        return subscripts.get(self, subscripts.as_key(key))

    @entry
    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts.put(self, subscripts.as_key(key), value)

    @entry
    def __len__(self) -> Any:
        if not self.stands_for.chain.shape:
            raise TypeError("len() of a 0-d tensor")
        if isinstance(self.stands_for.chain.shape[0], Node):
            if (call := entries.current()) and is_called_by(Traced.__len__, call.caller):
                return self.shape[0]
            redirect.request()
        return int(self.shape[0].__index__())

    def __iter__(self) -> Iterator[Any]:
        if not self.stands_for.chain.shape:
            raise TypeError("iteration over a 0-d tensor")
        return _rows(self[:])

    @entry
    def item(self) -> Any:
        return numbers.adopted(READ_SCALAR(self))

    def tolist(self) -> Any:
        if not self.stands_for.chain.is_static and is_looped_over(Traced.tolist, sys._getframe(1)):
            return _listed_rows(self.clone())  # one turn after another, and not a path for each whole list
        return [row.tolist() for row in self] if self.stands_for.chain.shape else self.item()

    @entry
    def __bool__(self) -> bool:
        return bool(aten.is_nonzero.default(self))

    @entry
    def __int__(self) -> int:
        return int(self.item())

    @entry
    def __float__(self) -> float:
        return float(self.item())

    @entry
    def __index__(self) -> int:
        if self.stands_for.chain.is_float or self.numel() != 1:
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return operator.index(self.long().item())  # type: ignore[arg-type]

    @entry
    def numpy(self, *, force: bool = False) -> Any:
        if self.dtype == torch.bfloat16 or (self.device.type != "cpu" and not force):
            raise TypeError(f"can't convert a {self.dtype} tensor on {self.device} to numpy")
        if self.requires_grad and not force:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
        array = self._real_array()
        return scoped.get(NumPy).array_over(self.detach().cpu()) if array is None else array

    def _real_array(self) -> Any:
        """What does not depend on the data can be given to any function in C."""
        memory, chain = self.stands_for.memory, self.stands_for.chain
        with oracle.building():
            if not (memory.value.is_constant and views.is_plain(chain, memory) and chain.is_static):
                return None
            memory.mirror = memory.value.value.contiguous().clone() if memory.mirror is None else memory.mirror
            array = memory.mirror.view(chain.dims).numpy()
            if memory.origin is not None or memory.is_read_only:
                array.flags.writeable = False
            return array

    @entry
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array.__array__(dtype) if is_data_array(array) else array.astype(dtype or array.dtype, copy=bool(copy))

    def as_subclass(self, cls: Any) -> Any:
        with oracle.building():
            view = self.stands_for
            return Traced.over(view.memory, view.chain, self.device, _stand_in_class(undisguised(cls)))

    def __copy__(self) -> Any:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = memo.setdefault(id(self.stands_for.memory), Storage(self.stands_for.memory.current()))
        copied.is_read_only = self.stands_for.memory.is_read_only
        copied.layout = self.stands_for.memory.layout  # views of one storage are copied as views of one
        with oracle.building():
            return Traced.over(copied, self.stands_for.chain, self.device)

    @entry
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not text.is_only_logged():
            raise text.refusal()
        with oracle.building():
            return f"tensor({text.PLACEHOLDER}, size={tuple(self.shape)}, dtype={self.stands_for.chain.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self) if self.stands_for.chain.shape else format(self.item(), spec)

    @entry
    def _about_memory(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("The model asks where this tensor lies in memory, and a graph has no such thing.")

    data_ptr = untyped_storage = storage = storage_offset = is_set_to = __dlpack__ = __reduce_ex__ = _about_memory
    _base = _version = property(_about_memory)


Traced.__module__, Traced.__qualname__ = torch.Tensor.__module__, torch.Tensor.__qualname__


@functools.cache
def _stand_in_class(kind: Any) -> type[Traced]:
    """For the model's own subclass of `Tensor`. Its methods and its `__torch_function__` run as in eager."""
    if kind is torch.Tensor:
        return Traced
    if any("__torch_dispatch__" in vars(base) for base in kind.__mro__ if base not in torch.Tensor.__mro__):
        raise Unsupported(f"The class {kind.__name__} has its own `__torch_dispatch__`, which is not followed.")

    def handle(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kind.__torch_function__(function, tuple(map(undisguised, types)), args, kwargs)

    own = {name: getattr(kind, name) for name in ("__getitem__", "__setitem__", "contiguous")}
    if kind.__torch_function__ is not NO_TORCH_FUNCTION:
        own["__torch_function__"] = classmethod(handle)
    made = TracedClass(kind.__name__, (kind, Traced), {**own, "plain": kind, "__module__": kind.__module__})
    return cast("type[Traced]", made)


def is_subclass_stand_in(kind: type) -> bool:
    return issubclass(kind, Traced) and kind.plain is not torch.Tensor


def _rows(tensor: Traced) -> Iterator[Any]:
    with oracle.building():
        mask, indices = subscripts.listed_positions(tensor.stands_for.node)
    if mask is not None:  # one question for each position, and its answer is a plain number
        value = tensor.stands_for.memory.value
        for index in indices:
            if _is_set(mask, index, is_unchanged=tensor.stands_for.memory.value is value):
                yield _known_row(tensor, index)
        return
    for row in numbers.counting(tensor.shape[0]):
        yield tensor[row]


def _listed_rows(tensor: torch.Tensor) -> Iterator[Any]:
    for row in tensor:
        yield row.tolist()


def _known_row(tensor: Traced, index: int) -> Traced:
    with oracle.building():
        row = Traced.holding(ops.full(tensor.stands_for.chain.shape[1:], index, torch.int64), tensor.device)
        row.stands_for.memory.is_overlapped = True  # in eager it is a view
        return row


@entry
def _is_set(mask: Node, index: int, is_unchanged: bool) -> bool:
    if not is_unchanged:
        raise Unsupported("The model writes to these positions while it loops over them.", "Loop over a clone().")
    with oracle.building():
        return oracle.decide(ops.pick(mask, 0, index))
