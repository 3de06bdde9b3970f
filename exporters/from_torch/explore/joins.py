"""Brings a run to the join point for its state, and gives it the values of all paths that join there."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from stillgraph._python.callers import FrameState
from stillgraph._python.exits import Continuation
from stillgraph._python.origins import current_line
from stillgraph.exporters.from_torch.control.entries import Entry
from stillgraph.exporters.from_torch.control.turns import StateSummary
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore import points, states
from stillgraph.exporters.from_torch.explore.cursor import Cursor, Unrepeatable
from stillgraph.exporters.from_torch.explore.layers import Merging
from stillgraph.exporters.from_torch.explore.points import Edge, Fork, JoinPoint, Point
from stillgraph.exporters.from_torch.explore.survey import Survey
from stillgraph.rewrites.ir.graph import Node

_RIVALS = 8  # the latest that a new join point is compared with


@dataclass(frozen=True)
class Location:
    """The position in the program at which a run may join others."""

    kind: Literal["fork", "exit", "stop"]
    entry: Entry
    continuation: Continuation | None  # where the entry's caller goes on; else it waits for the entry's result
    stamps: Hashable
    name: Hashable  # shared by the paths that ought to join here


class Joiner:
    """Joins one run with the paths before it. Its methods raise `HiddenState` where the state cannot be seen."""

    def __init__(self, cursor: Cursor, tracer: Tracer, merging: Merging) -> None:
        self.cursor, self._guide, self._tracer, self._merging = cursor, cursor.guide, tracer, merging

    def survey(self, location: Location) -> Survey:
        return Survey(*_frames(location), self._tracer, self._merging.plan)

    def described(self, location: Location) -> states.State:
        held, call = _frames(location)
        everything = [*(part for frame in held for part in frame.parts()), *call]
        found = states.snapshot(everything, self._tracer.heap, self._tracer.real, self._tracer.modes)
        self._guide.loops.latest_state = StateSummary(found.key, found.values)
        return found

    def _key(self, found: states.State, location: Location) -> Hashable:
        constants = () if self._guide.joins_constants else [x if x.is_constant else None for x in found.values]
        return location.kind, found.key, location.stamps, tuple(constants)

    def prepare(self, location: Location) -> None:
        self._merging.before_join(functools.partial(self.survey, location))

    def join(self, location: Location) -> bool:
        """Passes the join point here. Tells whether the stand-ins have got the values of several paths."""
        known, source = self.cursor.known, self.cursor.point
        if known and not (isinstance(known.target, JoinPoint) and known.target.kind == location.kind):
            return False
        if known and isinstance(known.target, JoinPoint) and len(known.target.arrivals) == 1:
            self._observe(known.target, source, location, is_new=False)
            self.cursor.go_to(known.target)
            return False
        found = self.arrive(location)
        return self.take_joined(found)

    def arrive(self, location: Location) -> states.State:
        """The stand-ins keep the values of this path."""
        known, source, found = self.cursor.known, self.cursor.point, self.described(location)
        key = self._key(found, location)
        join_point = known.target if known else self._guide.join_point_for(key, source)
        assert isinstance(join_point, JoinPoint)
        if join_point.key != key:
            raise Unrepeatable(current_line())
        join_point.kind = location.kind
        self._observe(join_point, source, location, is_new=not join_point.arrivals)
        self.cursor.go_to(join_point, found.values)
        return found

    def take_joined(self, found: states.State) -> bool:
        """For a run that stands at a join point in this state. Tells whether several paths lead there."""
        join_point = self.cursor.point
        assert isinstance(join_point, JoinPoint)
        if len(join_point.arrivals) == 1:
            return False
        values, facts = join_point.joined = join_point.joined or _joined(join_point)
        found.assign(values)
        self.cursor.oracle.know_only(facts)
        return True

    def add_exit(self, fork: Fork, side: bool, location: Location) -> Edge:
        """A truth test changes nothing, so a run that took this side would arrive in this state."""
        found = self.described(location)
        join_point = self._guide.join_point_for(self._key(found, location), fork)
        join_point.kind = location.kind
        self._observe(join_point, fork, location, is_new=not join_point.arrivals)
        facts = self.cursor.oracle.facts | {fork.condition: side}
        self._guide.add(edge := Edge(fork, side, join_point, set(), [], found.values, facts))
        return edge

    def _observe(self, point: JoinPoint, source: Point, location: Location, is_new: bool) -> None:
        if self._guide.may_join:
            self._merging.observe(point, source, location.name, functools.partial(self.survey, location), is_new)


def _frames(location: Location) -> tuple[list[FrameState], tuple[Any, ...]]:
    """What the frames hold, and the call that they wait for."""
    function, *arguments = location.entry.call
    return location.entry.frame_states(location.continuation), () if location.continuation else (
        function.__code__,
        *arguments,
    )


def _joined(join_point: JoinPoint) -> tuple[list[Node], dict[Node, bool]]:
    first, *others = (arrival.facts for arrival in join_point.arrivals)
    facts = {fact: side for fact, side in first.items() if all(other.get(fact) is side for other in others)}
    return points.joined_values(join_point), facts
