"""The state of a running model at a branch, to tell when two paths have met again.

A state is a key and some values. The key describes all that Python can see: the frames, what they lead to, and
what the run changed of the objects that were there before it. The values are the nodes behind its stand-ins.
Two paths with equal keys differ in nothing but those, so one run can go on for both.
"""

from __future__ import annotations

import contextvars
import sys
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._heap.records import Record, TensorRecord, geometry_of
from stillgraph._python.callers import HiddenState
from stillgraph._torch.private import active_modes, storage_key
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.explore import traversal
from stillgraph.exporters.from_torch.values import views
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.sharing import is_shared_with_numpy, overlaps
from stillgraph.exporters.from_torch.values.stand_ins import stand_in_class
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Storage
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.primitives.shapes import known_shape


@dataclass(frozen=True)
class State:
    """The state of a run: a key, and the nodes that may differ between states of one key."""

    key: tuple[Hashable, ...]
    values: tuple[Node, ...]
    _setters: tuple[Callable[[Node], None], ...]

    def is_same_as(self, other: State) -> bool:
        return self.key == other.key and self.values == other.values

    def assign(self, values: Sequence[Node]) -> None:
        """Puts other nodes behind the running model's stand-ins."""
        for old, new, setter in zip(self.values, values, self._setters, strict=True):
            if new is not old:
                setter(new)


class _Same:
    """Stands in a key for an object that equals only itself, and keeps its id from being used again."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.value is self.value


@dataclass(frozen=True)
class OuterState:
    """What the layers above add to each state."""

    held: Callable[[], tuple[Any, ...]]  # objects that outlive the call, though no frame may hold them
    unjoinable: Container[Node]  # values that equal only themselves


def beside_frames(heap: Heap, real: RealTensors, changed: Iterable[Record]) -> list[Any]:
    """With the heap's `changed` records, all of a state that no frame holds. May raise `HiddenState`."""
    if heap.opaque:
        raise HiddenState(f"the model can reach {heap.opaque[0]}, whose state cannot be seen")
    changes = [
        (id(record), tuple(record.change() or ()), record.value if isinstance(record, TensorRecord) else None)
        for record in changed
    ]
    return [_settings(), sys.exception(), *changes, tuple(real.overwritten()), scoped.get(OuterState).held()]


def snapshot(held: Iterable[Any], heap: Heap, real: RealTensors, ours: Sequence[object]) -> State:
    """`held` is what the frames hold, and `ours` are the capture's own objects among it. May raise `HiddenState`."""
    description = _Description(heap, real, ours)
    traversal.walk([(*held, *beside_frames(heap, real, heap.changed()))], description.visit)
    return description.finished()


def _settings() -> tuple[Any, ...]:
    variables = contextvars.copy_context().items()
    context = [(variable, _spelled_out(value)) for variable, value in variables if variable not in scoped.VARIABLES]
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return (
        *sorted(context, key=lambda entry: id(entry[0])),
        *autocast,
        *modes,
        *active_modes(),
        tuple(entries.notes().items()),
    )


def _spelled_out(setting: Any) -> Any:
    """The arithmetic contexts of `decimal` and `gmpy2`, which torch's sympy may set up, show all in their text."""
    is_arithmetic = (type(setting).__module__, type(setting).__name__) in (("decimal", "Context"), ("gmpy2", "context"))
    return repr(setting) if is_arithmetic else setting


class _Description:
    """A state while it is being built."""

    def __init__(self, heap: Heap, real: RealTensors, ours: Sequence[object]) -> None:
        self._heap, self._real = heap, real
        self._key: list[Hashable] = []
        self._values: list[Node] = []
        self._setters: list[Callable[[Node], None]] = []
        # Numbering objects as they are met tells which of them are one object.
        self._met = {id(value): (number, value) for number, value in enumerate(ours)}
        self._tensors: list[torch.Tensor] = []
        self._arrays, self._unjoinable = list(heap.arrays), scoped.get(OuterState).unjoinable

    def add_key(self, *parts: Hashable) -> None:
        self._key += parts

    def add_value(self, value: Node, setter: Callable[[Node], None], has_any_size: bool = False) -> None:
        self._key += (
            value.dtype,
            value.rank if has_any_size else known_shape(value),
            value in self._unjoinable and value,
        )
        self._values.append(value)
        self._setters.append(setter)

    def visit(self, value: Any) -> Sequence[Any]:
        """Adds what is the object's own, and gives what it holds."""
        kind = type(value)
        if parts.is_value(value):
            self._key += (id(kind), repr(value) if kind in (float, complex, range) else value)
        elif kind is tuple:
            self._key += ("tuple", len(value))
            return tuple(value)
        elif id(value) in self._met:
            self._key += ("again", self._met[id(value)][0])
        elif value in self._heap and issubclass(kind, torch.Tensor) and self._has_new_memory(value):
            self._met[id(value)] = len(self._met), value
            self._key.append(_Same(value))
            self._tensors.append(value)
        elif traversal.is_fixed(value, self._heap):
            self._key.append(_Same(value))
        else:
            self._met[id(value)] = len(self._met), value
            return self._contents(value)
        return ()

    def _has_new_memory(self, tensor: torch.Tensor) -> bool:
        return self._real.is_rebound(tensor) or self._real.is_born(tensor)

    def _contents(self, value: Any) -> Sequence[Any]:
        kind = type(value)
        if any(
            type(watch) is not weakref.ref or watch.__callback__ is not None for watch in weakref.getweakrefs(value)
        ):
            raise HiddenState(f"something runs when a {kind.__qualname__} is freed")
        if (stand_in := stand_in_class(value)) and (held := stand_in.describe_in(value, self)) is not None:
            return held
        if issubclass(kind, torch.Tensor):
            if value.requires_grad and value.grad_fn is not None:
                raise HiddenState("autograd holds the history of a tensor")
            self._tensors.append(value)
            return ("tensor", torch.Tensor if kind is Traced else kind, value.device, value.requires_grad, vars(value))
        found = traversal.parts_of(value)
        if issubclass(kind, np.ndarray):
            self._arrays.append(value)
        if kind is FunctionType:
            self._key += (_Same(value.__code__), _Same(value.__globals__))
        return (len(found), *found)

    def finished(self) -> State:
        """Tensors come last: how one is described depends on which others share its memory."""
        groups: dict[Storage | int, list[tuple[int, torch.Tensor]]] = {}
        for number, tensor in enumerate(self._tensors):
            memory = self._real.lift(tensor).stands_for.memory if self._real.is_traced(tensor) else storage_key(tensor)
            groups.setdefault(memory, []).append((number, tensor))
        storages = [memory for memory in groups if isinstance(memory, Storage)]
        for memory in storages:
            storages += [twin for twin, _ in memory.living_twins() if twin not in storages]
        for memory in dict.fromkeys([*groups, *storages]):
            members = groups.get(memory, [])
            self._key.append(tuple([number for number, _ in members]))
            tensors = [tensor for _, tensor in members]
            if isinstance(memory, Storage):
                self._add_traced(memory, tensors, storages)
            else:
                self._add_real(tensors)
        return State(tuple(self._key), tuple(self._values), tuple(self._setters))

    def _add_traced(self, memory: Storage, tensors: list[torch.Tensor], storages: list[Storage]) -> None:
        chains = [self._real.lift(tensor).stands_for.chain for tensor in tensors]
        twins = tuple([(storages.index(twin), shared) for twin, shared in memory.living_twins()])
        if memory.mirror is not None and overlaps(memory.mirror, self._arrays):
            raise HiddenState("a tensor shares its memory with a NumPy array")
        if len(tensors) == 1 and not twins and memory.is_private and views.is_whole(chains[0], memory):
            if isinstance(tensors[0], Traced) and tensors[0].describe_alone_in(self):
                return
            if not memory.is_read_only:
                self._add_sole(tensors[0], memory.layout)
                return
        self._key += ("shared", memory.origin, memory.is_overlapped, memory.is_read_only, twins, *chains)
        if memory.origin is not None and not memory.was_written:
            self._key.append(memory.current())
        else:
            self.add_value(memory.current(), memory.replace)

    def _add_sole(self, tensor: torch.Tensor, layout: views.Layout) -> None:
        """The only tensor on its memory. It can take any value, of any size."""
        self._key += ("sole", layout)
        real, device = self._real, tensor.device  # a setter that held `self` would keep all that it met alive
        self.add_value(self._real.node(tensor), lambda x: real.rebind(tensor, Traced.holding(x, device, layout)))

    def _add_real(self, tensors: list[torch.Tensor]) -> None:
        first = tensors[0]
        if first.layout != torch.strided or first.is_complex() or first.is_quantized or first.is_meta:
            raise HiddenState("the model holds a complex, quantised, sparse or meta tensor")
        if is_shared_with_numpy(first) and overlaps(first, self._arrays):
            raise HiddenState("a tensor shares its memory with a NumPy array")
        if not self._real.is_born(first):  # no run writes to it
            self._key += (_Same(first.untyped_storage()), *map(geometry_of, tensors))
        elif len(tensors) == 1 and first.is_contiguous() and first.nbytes == first.untyped_storage().nbytes():
            self._add_sole(first, None)
        else:
            self._key += [(geometry_of(tensor)[1:], self._real.node(tensor)) for tensor in tensors]
