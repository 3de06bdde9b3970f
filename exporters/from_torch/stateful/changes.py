"""Finds where the runs of a model leave something for the next call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import torch

from stillgraph._base.refusals import Refused
from stillgraph._heap import parts
from stillgraph._heap.differences import are_equal
from stillgraph._heap.heap import Heap
from stillgraph._heap.places import NoPlace, Place, places_in
from stillgraph._heap.records import Record, TensorRecord, geometry_of, variable_of
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.stateful.logs import Logs
from stillgraph.exporters.from_torch.stateful.outlines import NotCarriable
from stillgraph.exporters.from_torch.values.memory import RealTensors


def start_again(reason: str, subject: Hashable = None) -> NoReturn:
    """A call may begin in more states than the runs so far did."""
    raise Restart(Topic.STATE, reason, subject)


def refusal(problem: NotCarriable) -> Refused:
    return Refused(problem.problem, problem.way_out)


class Changes:
    """The places, tensors and logs that any run so far has changed."""

    def __init__(self, includes_arguments: bool) -> None:
        self._includes_arguments = includes_arguments
        self.places: dict[Hashable, Place] = {}
        self.written: dict[Hashable, tuple[str, torch.Tensor]] = {}  # tensors that change in place, by geometry
        self.logs = Logs()

    def __len__(self) -> int:
        return len(self.places) + len(self.written) + len(self.logs)

    @property
    def paths(self) -> list[str]:
        return [*(place.path for place in self.places.values()), *(path for path, _ in self.written.values())]

    def add(self, heap: Heap, real: RealTensors) -> bool:
        """Those of a run that has ended. Tells whether any is new."""
        known = len(self.places), len(self.written), len(self.logs)
        moved = {id(record.value) for record in heap.changed() if isinstance(record, TensorRecord)}
        for tensor in (tensor for tensor in real.overwritten_tensors() if id(tensor) not in moved):
            geometry = geometry_of(tensor)
            self.written.setdefault(geometry, (heap.storage_paths.get(geometry[0], "a tensor"), tensor))
        changed: dict[Record, list[Place]] = {}
        for record in self._records(heap, real):
            if not isinstance(record, TensorRecord) or not record.has_only_new_entries:
                changed[record] = list(_places(record))
            elif real.is_traced(record.value) or not are_equal(record.alias, record.value.detach()):
                self.written.setdefault(geometry_of(record.alias), (record.path, record.value))
        if (
            self.places
            or self.written
            or not all(_is_as_it_was(x, heap, real) for each in changed.values() for x in each)
        ):
            for record, places in changed.items():
                if all(place.key in self.places for place in places) or not self.logs.adopt(record, heap):
                    self.places |= {place.key: place for place in places if place.key not in self.places}
        _require_nothing_lasting(heap)
        return known != (len(self.places), len(self.written), len(self.logs))

    def _records(self, heap: Heap, real: RealTensors) -> Iterator[Record]:
        for record in heap.changed():
            if type(record.value) is parts.CACHE:
                _require_pure(record, heap, real)
            elif self._includes_arguments or not heap.is_only_in_arguments(record.value):
                yield record


def _places(record: Record) -> Iterator[Place]:
    try:
        yield from places_in(record)
    except NoPlace:
        why = f"no tensor can stand for this change of a {type(record.value).__qualname__}"
        raise refusal(NotCarriable(record.path, why)) from None


def _depends_on_data(value: Any, real: RealTensors) -> bool:
    return parts.is_stand_in(value) or (issubclass(type(value), torch.Tensor) and real.is_traced(value))


def _is_as_it_was(place: Place, heap: Heap, real: RealTensors) -> bool:
    return are_equal(place.initial, place.get(), lambda value: value in heap or _depends_on_data(value, real))


def _require_pure(cache: Record, heap: Heap, real: RealTensors) -> None:
    """A cached result may depend on the data only by way of its key. Else a later call would get this one's."""

    def holds_data(value: Any) -> bool:
        inside = parts.reachable(value, lambda part: part in heap or parts.is_stand_in(part))
        return any(_depends_on_data(part, real) for part in inside)

    if holds_data(cache.change()) and not holds_data(parts.keys_of_cache(cache.value)):
        raise refusal(NotCarriable(f"a result of {cache.path}", "that cached result depends on the data"))


def _require_nothing_lasting(heap: Heap) -> None:
    for path in heap.lasting_changes():
        if variable_of(path) in heap.read:
            raise refusal(NotCarriable(path, "that lies in a library, where the export cannot follow it"))
