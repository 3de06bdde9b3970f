"""The state of a running model at a branch, to tell when two paths have met again.

Two states have the same future if all their live Python values are equal, and their tensors differ
only in values that the graph treats as opaque.
"""

from __future__ import annotations

import dis
import functools
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stillgraph.exporters._capture import numbers
from stillgraph.exporters._capture.frames import model_frames
from stillgraph.exporters._capture.memory import RealTensors
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.rewrites._graph import Node
from stillgraph.rewrites._ops import TRANSPARENT

_PLAIN = {int, bool, str, bytes, type(None), range, torch.dtype, torch.device}
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"_buffers", "_modules"}
_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}


@dataclass(frozen=True)
class State:
    key: tuple[Hashable, ...]  # all but the graph's values
    values: tuple[Node, ...]


@functools.lru_cache(maxsize=4096)
def _live_names(code: CodeType, offset: int) -> list[str]:
    """The local variables that the code after `offset` may read before it assigns them."""
    steps = list(dis.get_instructions(code))
    place_of = {step.offset: place for place, step in enumerate(steps)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    following: list[list[int]] = []
    for place, step in enumerate(steps):
        targets = [entry.target for entry in handlers if entry.start <= step.offset < entry.end]
        targets += [step.argval] if step.opcode in dis.hasjrel else []
        falls_through = step.opname not in _NO_NEXT and place + 1 < len(steps)
        following.append([place_of[target] for target in targets] + [place + 1] * falls_through)

    def is_live(name: str) -> bool:
        todo, seen = [max(place for at, place in place_of.items() if at <= offset)], set()
        while todo:
            place = todo.pop()
            step = steps[place]
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "FAST" in step.opname and name in names:
                if "LOAD" in step.opname:
                    return True
            elif place not in seen:
                seen.add(place)
                todo += following[place]
        return False

    return [*filter(is_live, code.co_varnames), *code.co_cellvars, *code.co_freevars]


class _Description:
    def __init__(self, real: RealTensors) -> None:
        self.key: list[Hashable] = []
        self.values: list[Node] = []
        self._real = real
        self._seen: dict[int, tuple[int, object]] = {}

    def _is_new(self, value: object) -> bool:
        """Also notes which values are one object."""
        known = len(self._seen)
        self.key.append(self._seen.setdefault(id(value), (known, value))[0])
        return len(self._seen) > known

    def add(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self.key += (kind, value)
        elif kind is float:
            self.key.append(repr(value))
        elif issubclass(kind, numbers.SYMBOLIC):
            self.key.append(kind)
            self.values.append(value.node.value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, (type, ModuleType)) or depth > 24:
            self.key.append(id(value))
        elif kind is tuple or self._is_new(value):
            parts = _parts(value)
            self.key += (kind, len(parts))
            for part in parts:
                self.add(part, depth + 1)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if not self._real.is_traced(tensor):
            if self._real.is_born(tensor):
                self.key.append("constant")
                self.values.append(self._real.node(tensor))
            else:
                self.key.append(id(tensor))
            return
        traced: Traced = self._real.lift(tensor)
        self._is_new(traced.memory)
        self.key.append(traced.memory.layout)
        self.values += (traced.memory.value, traced.chain)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, torch.nn.Module):
        return [part for name, part in vars(value).items() if name not in _MODULE_FIELDS]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return [value.shape, value.tobytes()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [id(value.__code__)]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, operator.length_hint(value) if hasattr(value, "__next__") else 0]


def snapshot(condition: Node, place: Hashable, real: RealTensors) -> State:
    description = _Description(real)
    for frame in model_frames():
        variables = frame.f_locals
        for name in _live_names(frame.f_code, frame.f_lasti):
            description.add(variables.get(name))
    return State((place, *description.key), (condition, *description.values))


def correspondence(known: State, new: State) -> dict[Node, Node] | None:
    """For each value of `known` its partner in `new`, if one's future can stand for the other's."""
    partners: dict[Node, Node] = {}
    todo = list(zip(known.values, new.values, strict=True))
    while todo:
        a, b = todo.pop()
        if a in partners:
            if partners[a] is not b:
                return None
            continue
        partners[a] = b
        if a.dtype != b.dtype or _fixed_sizes(a) != _fixed_sizes(b):
            return None
        if not a.is_float and not a.bounds[0] <= b.bounds[0] <= b.bounds[1] <= a.bounds[1]:
            return None
        if a.op in TRANSPARENT:
            if a is not b and (a.is_constant or (a.op, a.attrs, len(a.inputs)) != (b.op, b.attrs, len(b.inputs))):
                return None
            todo += zip(a.inputs, b.inputs, strict=True)
        todo += zip(a.needs[len(a.inputs) :], b.needs[len(b.inputs) :], strict=True)
    return partners


def _fixed_sizes(node: Node) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in node.shape]
