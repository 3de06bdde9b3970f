"""Brings a run to the meeting for its state, and gives it the values of all paths that join there."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from stillgraph._torch.frames import current_line
from stillgraph.exporters.from_torch.capture import points, state
from stillgraph.exporters.from_torch.capture.callers import Held, held_by_callers
from stillgraph.exporters.from_torch.capture.entries import Entry
from stillgraph.exporters.from_torch.capture.exits import Onward
from stillgraph.exporters.from_torch.capture.merging.replacing import follow_plan
from stillgraph.exporters.from_torch.capture.merging.sketches import sketch_of
from stillgraph.exporters.from_torch.capture.merging.survey import Survey
from stillgraph.exporters.from_torch.capture.points import Fork, Meeting, Point, Stretch
from stillgraph.exporters.from_torch.capture.tracer import Tracer
from stillgraph.exporters.from_torch.capture.trail import Trail, Unrepeatable
from stillgraph.exporters.from_torch.capture.turns import Glimpse
from stillgraph.rewrites.ir.graph import Node

_RIVALS = 8  # the latest that a new meeting is compared with


@dataclass(frozen=True)
class Spot:
    """Where in the program a run stands."""

    kind: Literal["fork", "exit", "stop"]
    entry: Entry
    onward: Onward | None  # where the entry's caller goes on; else it waits for the entry's result
    stamps: Hashable
    name: Hashable  # shared by the paths that ought to join here


class Meetings:
    """Of one run. Its methods raise `Unknown` where the state cannot be seen."""

    def __init__(self, trail: Trail, tracer: Tracer) -> None:
        self._trail, self._guide, self._tracer = trail, trail.guide, tracer
        self.plan = self._guide.adviser.plan if self._guide.adviser else {}

    def survey(self, spot: Spot) -> Survey:
        return Survey(*_frames(spot), self._tracer, self.plan)

    def described(self, spot: Spot) -> state.State:
        held, call = _frames(spot)
        everything = [*(part for frame in held for part in frame.parts()), *call]
        found = state.snapshot(everything, self._tracer.heap, self._tracer.real, self._tracer.modes)
        self._guide.loops.latest_state = Glimpse(found.key, found.values)
        return found

    def _key(self, found: state.State, spot: Spot) -> Hashable:
        constants = () if self._guide.joins_constants else [x if x.is_constant else None for x in found.values]
        return spot.kind, found.key, spot.stamps, tuple(constants)

    def follow_plan(self, spot: Spot) -> None:
        if self.plan:
            follow_plan(self.plan, lambda: self.survey(spot))

    def join(self, spot: Spot) -> bool:
        """Passes the meeting here. Tells whether the stand-ins have got the values of several paths."""
        known, source = self._trail.known, self._trail.point
        if known and not (isinstance(known.target, Meeting) and known.target.kind == spot.kind):
            return False
        if known and len(known.target.arrivals) == 1:
            self._advise(known.target, source, spot, is_new=False)
            self._trail.go_to(known.target)
            return False
        found = self.arrive(spot)
        return self.take_joined(found)

    def arrive(self, spot: Spot) -> state.State:
        """The stand-ins keep the values of this path."""
        known, source, found = self._trail.known, self._trail.point, self.described(spot)
        key = self._key(found, spot)
        meeting = known.target if known else self._guide.meeting_for(key, source)
        assert isinstance(meeting, Meeting)
        if meeting.key != key:
            raise Unrepeatable(current_line())
        meeting.kind = spot.kind
        self._advise(meeting, source, spot, is_new=not meeting.arrivals)
        self._trail.go_to(meeting, found.values)
        return found

    def take_joined(self, found: state.State) -> bool:
        """For a run that stands at a meeting in this state. Tells whether several paths lead there."""
        meeting = self._trail.point
        assert isinstance(meeting, Meeting)
        if len(meeting.arrivals) == 1:
            return False
        values, facts = meeting.joined = meeting.joined or _joined(meeting)
        found.assign(values)
        self._trail.oracle.know_only(facts)
        return True

    def add_exit(self, fork: Fork, side: bool, spot: Spot) -> Stretch:
        """A truth test changes nothing, so a run that took this side would arrive in this state."""
        found = self.described(spot)
        meeting = self._guide.meeting_for(self._key(found, spot), fork)
        meeting.kind = spot.kind
        self._advise(meeting, fork, spot, is_new=not meeting.arrivals)
        facts = self._trail.oracle.facts | {fork.condition: side}
        self._guide.add(stretch := Stretch(fork, side, meeting, set(), [], found.values, facts))
        return stretch

    def _advise(self, meeting: Point, source: Point, spot: Spot, is_new: bool) -> None:
        """Shows the adviser the state at a meeting."""
        adviser = self._guide.adviser
        if adviser is None or not self._guide.may_join:
            return
        assert isinstance(meeting, Meeting)
        rivals = adviser.rivals(spot.name, meeting) if is_new else []
        if adviser.is_sketching and meeting.sketch is None:
            meeting.sketch = sketch_of(self.survey(spot))
        if rivals and meeting.sketch:
            others = points.not_behind(rivals[-_RIVALS:], source)
            adviser.compare(meeting.sketch, [other.sketch for other in others if other.sketch])


def _frames(spot: Spot) -> tuple[list[Held], tuple[Any, ...]]:
    """What the frames hold, and the call that they wait for."""
    function, *arguments = spot.entry.call
    return held_by_callers(spot.entry.frame, spot.onward), () if spot.onward else (function.__code__, *arguments)


def _joined(meeting: Meeting) -> tuple[list[Node], dict[Node, bool]]:
    first, *others = (arrival.facts for arrival in meeting.arrivals)
    facts = {fact: side for fact, side in first.items() if all(other.get(fact) is side for other in others)}
    return points.joined_values(meeting), facts
