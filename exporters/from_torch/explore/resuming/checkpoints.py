"""Puts the objects of a running model back to what they were.

No result rests on its being complete, since the state is described again afterwards.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, GeneratorType
from typing import Any

import torch

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._heap.records import Contents, Record
from stillgraph._python.callers import FrameState, HiddenState
from stillgraph._python.flow import flow_of
from stillgraph._python.frames import EMPTY, Frame
from stillgraph._python.origins import owner
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore.survey import Survey
from stillgraph.exporters.from_torch.values.stand_ins import stand_in_class
from stillgraph.exporters.from_torch.values.tensor import Traced

Undo = Callable[[], None]

_SEEING_LIFETIMES = (
    *(gc, sys.getrefcount, weakref, weakref.ref, weakref.proxy, weakref.finalize),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, weakref.WeakMethod),
)


def sees_lifetimes(heap: Heap) -> bool:
    """Whether the model could tell that a checkpoint keeps its objects alive."""
    return any(means in heap for means in _SEEING_LIFETIMES)


class Checkpoint:
    """The objects of a run at one moment. It holds no frame, which would keep all that the frame gets later."""

    def __init__(self, held: Sequence[FrameState], survey: Survey, tracer: Tracer) -> None:
        """May raise `HiddenState`."""
        self.stack = held[0].waiting
        self._positions = _positions(held)
        self._variables = [frame.variables for frame in held]
        self._lasting: list[Record] = []
        self._undo = [tracer.heap.saved(), tracer.real.saved()]
        for value in survey.objects():
            self._save(value, tracer)

    def _save(self, value: Any, tracer: Tracer) -> None:
        if _acts_when_freed(value):
            raise HiddenState("something may run when an object is freed")
        if issubclass(type(value), torch.Tensor):
            self._undo.append(_if_changed(Record(vars(value), "")))
            if tracer.real.is_traced(value):
                self._undo.append(Traced.saved(tracer.real.lift(value)))
            elif tracer.real.is_born(value):
                self._undo.append(Contents(value, "").restore)
        elif (stand_in := stand_in_class(value)) and (undo := stand_in.saved(value)):
            self._undo.append(undo)
        elif parts.is_restorable(value):
            self._undo.append(_if_changed(Record(value, "")))
        elif parts.is_iterator(value):
            self._lasting.append(Record(value, ""))

    def is_within_reach(self, held: Sequence[FrameState]) -> bool:
        """`held` is what the frames hold now."""
        if _positions(held) != self._positions or any(record.change() is not None for record in self._lasting):
            return False
        return not any(then is EMPTY for _, _, then in self._reassigned(held))

    def restore(self, held: Sequence[FrameState]) -> None:
        for frame, name, then in self._reassigned(held):
            frame.assign(name, then)
        for undo in self._undo:
            undo()

    def _reassigned(self, held: Sequence[FrameState]) -> list[tuple[Frame, str, Any]]:
        found = []
        for frame, variables in zip((one.frame for one in held), self._variables, strict=True):
            now = frame.variables()
            found += [(frame, name, then) for name, then in variables.items() if now[name] is not then]
        return found


def _positions(held: Sequence[FrameState]) -> list[tuple[int, int]]:
    """The innermost frame is the one that jumps."""
    return [(id(one.frame.frame.f_code), one.index if depth else 0) for depth, one in enumerate(held)]


def _acts_when_freed(value: Any) -> bool:
    if type(value) is GeneratorType:
        return not value.gi_running and _has_handlers(value.gi_code)
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _has_handlers(code: CodeType) -> bool:
    return owner(code.co_filename) != "ours" and flow_of(code).has_handlers


def _if_changed(record: Record) -> Undo:
    return lambda: None if record.change() is None else record.restore()
