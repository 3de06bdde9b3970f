"""The state of a running model at a branch, to tell when two paths have met again.

Two states have the same future if all their live Python values are equal, and their tensors differ
only in values that the graph treats as opaque.
"""

from __future__ import annotations

import gc
import operator
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stillgraph.exporters._capture import numbers
from stillgraph.exporters._capture.bytecode import dependencies
from stillgraph.exporters._capture.frames import model_frames, owner
from stillgraph.exporters._capture.memory import RealTensors
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.rewrites._graph import Node
from stillgraph.rewrites._ops import TRANSPARENT

_PLAIN = {int, bool, str, bytes, type(None), range, torch.dtype, torch.device}
_GLOBAL_STATE = {int, float, bool, str, list, dict, set}
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"_buffers", "_modules"}


@dataclass(frozen=True)
class State:
    key: tuple[Hashable, ...]  # all but the graph's values
    values: tuple[Node, ...]


class History:
    """The answers that were given while each running frame was on the stack, by where it stood."""

    def __init__(self) -> None:
        self._answers: dict[FrameType, list[tuple[int, Hashable]]] = {}

    def note(self, answer: Hashable) -> None:
        self._answers = {frame: self._answers.get(frame, []) for frame in model_frames()}
        for frame, answers in self._answers.items():
            answers.append((frame.f_lasti, answer))

    def behind(self, frame: FrameType, offsets: frozenset[int] | None) -> tuple[Hashable, ...]:
        return tuple([answer for at, answer in self._answers.get(frame, ()) if offsets is None or at in offsets])


class _Description:
    def __init__(self, real: RealTensors) -> None:
        self.key: list[Any] = []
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
            self.values.append(numbers.value_of(value))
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
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return [value.shape, value.tobytes()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [id(value.__code__), *(value.__defaults__ or ()), *(value.__closure__ or ())]
    if isinstance(value, CellType):
        return gc.get_referents(value)
    if isinstance(value, GeneratorType):
        return [value.gi_frame.f_lasti, *value.gi_frame.f_locals.values()] if value.gi_frame else []
    if hasattr(value, "__next__"):  # what it runs over, and how much is left
        return [operator.length_hint(value), *gc.get_referents(value)]
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots]


def snapshot(condition: Node, place: Hashable, real: RealTensors, history: History) -> State:
    description = _Description(real)
    for frame in model_frames():
        variables, needs = frame.f_locals, dependencies(frame.f_code, frame.f_lasti)
        description.key.append(history.behind(frame, needs.offsets))
        for name in needs.names:
            description.add(variables.get(name))
        if owner(frame.f_code.co_filename) == "user":
            for name in frame.f_code.co_names:
                if type(value := frame.f_globals.get(name)) in _GLOBAL_STATE:
                    description.add(value)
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
