"""Puts the objects of a running model back to what they were.

No result rests on its being complete, since the state is described again afterwards.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, GeneratorType
from typing import Any

import torch

from stillgraph._torch.frames import owner
from stillgraph._torch.state import parts
from stillgraph._torch.state.heap import Heap
from stillgraph._torch.state.records import Contents, Record
from stillgraph.exporters.from_torch.capture import numbers
from stillgraph.exporters.from_torch.capture.callers import Held, Unknown
from stillgraph.exporters.from_torch.capture.flow import flow_of
from stillgraph.exporters.from_torch.capture.merging.lists import DataList
from stillgraph.exporters.from_torch.capture.merging.survey import Survey
from stillgraph.exporters.from_torch.capture.stack import EMPTY, Frame
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.exporters.from_torch.capture.tracer import Tracer

Undo = Callable[[], None]

_SEEING_LIFETIMES = (
    *(gc, sys.getrefcount, weakref, weakref.ref, weakref.proxy, weakref.finalize),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, weakref.WeakMethod),
)


def sees_lifetimes(heap: Heap) -> bool:
    """Whether the model could tell that a checkpoint keeps its objects alive."""
    return any(means in heap for means in _SEEING_LIFETIMES)


class Checkpoint:
    """It holds no frame, which would keep all that the frame gets later."""

    def __init__(self, held: Sequence[Held], survey: Survey, tracer: Tracer) -> None:
        """May raise `Unknown`."""
        self.stack = held[0].waiting
        self._places = _places(held)
        self._variables = [frame.variables for frame in held]
        self._lasting: list[Record] = []
        self._undo = [tracer.heap.saved(), tracer.real.saved()]
        for value in survey.objects():
            self._save(value, tracer)

    def _save(self, value: Any, tracer: Tracer) -> None:
        if _acts_when_freed(value):
            raise Unknown("something may run when an object is freed")
        if numbers.is_symbolic(value):
            self._undo.append(functools.partial(setattr, value, "node", value.node))
        elif type(value) is DataList:
            self._undo.append(_saved_list(value))
        elif issubclass(type(value), torch.Tensor):
            self._undo.append(_if_changed(Record(vars(value), "")))
            if tracer.real.is_traced(value):
                self._undo.append(Traced.saved(tracer.real.lift(value)))
            elif tracer.real.is_born(value):
                self._undo.append(Contents(value, "").restore)
        elif parts.is_restorable(value):
            self._undo.append(_if_changed(Record(value, "")))
        elif parts.is_iterator(value):
            self._lasting.append(Record(value, ""))

    def is_within_reach(self, held: Sequence[Held]) -> bool:
        """`held` is what the frames hold now."""
        if _places(held) != self._places or any(record.change() is not None for record in self._lasting):
            return False
        return not any(then is EMPTY for _, _, then in self._reassigned(held))

    def restore(self, held: Sequence[Held]) -> None:
        for frame, name, then in self._reassigned(held):
            frame.assign(name, then)
        for undo in self._undo:
            undo()

    def _reassigned(self, held: Sequence[Held]) -> list[tuple[Frame, str, Any]]:
        found = []
        for frame, variables in zip((one.frame for one in held), self._variables, strict=True):
            now = frame.variables()
            found += [(frame, name, then) for name, then in variables.items() if now[name] is not then]
        return found


def _places(held: Sequence[Held]) -> list[tuple[int, int]]:
    """The innermost frame is the one that jumps."""
    return [(id(one.frame.frame.f_code), one.place if depth else 0) for depth, one in enumerate(held)]


def _acts_when_freed(value: Any) -> bool:
    if type(value) is GeneratorType:
        return not value.gi_running and _has_handlers(value.gi_code)
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _has_handlers(code: CodeType) -> bool:
    return owner(code.co_filename) != "ours" and any(step.opname == "PUSH_EXC_INFO" for step in flow_of(code).steps)


def _if_changed(record: Record) -> Undo:
    return lambda: None if record.change() is None else record.restore()


def _saved_list(items: DataList) -> Undo:
    head, length, nodes, tail = items.head, items.head.length, list(items.head.nodes), list(items.tail)

    def undo() -> None:
        items.head, items.tail, head.length, head.nodes = head, tail, length, nodes

    return undo
