"""Containers that a call adds to. Each is taken for a log, and left out of the state, until a run reads it."""

from __future__ import annotations

import io
from collections import deque
from dataclasses import dataclass
from typing import Any, NoReturn

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._heap.places import Place, places_holding
from stillgraph._heap.records import Record
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.stateful.unread import Unread, unread

_CONTAINERS = (list, deque, set, dict, io.StringIO)


@dataclass
class _Log:
    container: Any
    stand_in: Unread
    places: list[Place]  # all that hold it


class Logs:
    """The containers that count as logs, and those that have turned out to be read."""

    def __init__(self) -> None:
        self._logs: dict[int, _Log] = {}
        self._read: set[int] = set()
        self._heap_size = 0  # when their holders were looked for

    def __len__(self) -> int:
        return len(self._logs)

    @property
    def stand_ins(self) -> list[Unread]:
        return [log.stand_in for log in self._logs.values()]

    def adopt(self, record: Record, heap: Heap) -> bool:
        """Tells whether the changed object counts as a log from now on."""
        value = record.value
        is_plain = issubclass(type(value), _CONTAINERS) and not parts.is_python_class(type(value))
        if type(record) is not Record or not is_plain or record.path.endswith(".") or id(value) in self._read:
            return False
        if id(value) in self._logs or (places := places_holding(heap, value)) is None:
            self._drop(value)
            return False

        def on_read() -> NoReturn:
            self._drop(value)
            raise Restart(Topic.STATE, f"a call reads {record.path}, so that is no log", id(value))

        self._logs[id(value)] = _Log(value, unread(type(value), heap, on_read), places)
        return True

    def _drop(self, container: Any) -> None:
        self._read.add(id(container))
        self._logs.pop(id(container), None)

    def have_other_holders(self, heap: Heap) -> bool:
        """Code that a run has entered for the first time may have reached a log by another way."""
        if len(heap) == self._heap_size:
            return False
        self._heap_size, found = len(heap), False
        for log in list(self._logs.values()):
            places, known = places_holding(heap, log.container), {place.key for place in log.places}
            if places is None:
                self._drop(log.container)
            log.places += [place for place in places or () if place.key not in known]
            found |= places is None or len(log.places) > len(known)
        return found

    def hide(self) -> None:
        for log in self._logs.values():
            _exchange(log.places, log.container, log.stand_in)

    def reveal(self) -> None:
        for log in self._logs.values():
            _exchange(log.places, log.stand_in, log.container)


def _exchange(places: list[Place], old: Any, new: Any) -> None:
    for place in places:
        if place.get() is old:
            place.put(new)
