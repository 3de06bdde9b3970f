"""Places that are left out of the state, since a call may only write to them, as in `self.last_boxes = boxes`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import torch

from stillgraph._heap.heap import Heap
from stillgraph._heap.places import Place
from stillgraph.exporters.from_torch.stateful import unread
from stillgraph.exporters.from_torch.stateful.changes import refusal, start_again
from stillgraph.exporters.from_torch.stateful.outlines import NotCarriable, StateOutline
from stillgraph.exporters.from_torch.values.stand_ins import undisguised
from stillgraph.exporters.from_torch.values.tensor import Traced


class Scratch:
    """A later call finds a stand-in there. If it reads that, the place is carried after all, or refused."""

    def __init__(self) -> None:
        self._places: dict[Hashable, NotCarriable | None] = {}  # with the reason, if one cannot be carried
        self._read: set[Hashable] = set()
        self._stand_ins: dict[tuple[Hashable, type], unread.Unread] = {}

    def __contains__(self, place: Place) -> bool:
        return place.key in self._places

    @property
    def stand_ins(self) -> list[unread.Unread]:
        return list(self._stand_ins.values())

    def adopt(self, place: Place, problem: NotCarriable | None = None) -> bool:
        """Tells whether the place is left out from now on. Without a `problem`, that only saves work."""
        if place.holds_items or place in self or place.key in self._read:
            return False
        self._places[place.key] = problem
        return True

    def note_read(self, place: Place) -> NoReturn:
        if problem := self._places[place.key]:
            raise refusal(problem)
        del self._places[place.key]
        self._read.add(place.key)
        start_again(f"a call reads {place.path}", place.key)

    def outline(self, place: Place, value: Any, heap: Heap) -> StateOutline:
        """Only the class of the value is kept, since `isinstance` is no reading."""
        kind = torch.Tensor if type(value) is Traced else undisguised(type(value))
        key = place.key, kind
        if unread.is_unread(value) and self._stand_ins.get(key) is not value:
            unread.read(value)
        if key not in self._stand_ins:
            self._stand_ins[key] = unread.unread(kind, heap, lambda: self.note_read(place))
        return StateOutline(key, lambda made: self._stand_ins[key])
