"""Decides at each stop which side of a frame's branches goes on."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FrameType

from stillgraph.exporters.from_torch import oracle, tracing
from stillgraph.exporters.from_torch.capture.callers import Held, Unknown, held_by_callers
from stillgraph.exporters.from_torch.capture.entries import Entry
from stillgraph.exporters.from_torch.capture.exits import Onward
from stillgraph.exporters.from_torch.capture.flow import flow_of
from stillgraph.exporters.from_torch.capture.meetings import Meetings, Spot
from stillgraph.exporters.from_torch.capture.points import End, Fork, Meeting, Point, Stretch
from stillgraph.exporters.from_torch.capture.redirect import Rerun, Restart
from stillgraph.exporters.from_torch.capture.resuming.checkpoints import Checkpoint, sees_lifetimes
from stillgraph.exporters.from_torch.capture.resuming.resumption import Resumption
from stillgraph.exporters.from_torch.capture.resuming.retracing import repeating_caller, way_to_open_side
from stillgraph.exporters.from_torch.capture.resuming.stops import Jump, Position, Stop, stops_of
from stillgraph.exporters.from_torch.capture.stack import EMPTY
from stillgraph.exporters.from_torch.capture.state import State
from stillgraph.exporters.from_torch.capture.trail import Trail
from stillgraph.exporters.from_torch.capture.turns import OutOfTurns
from stillgraph.rewrites.ir.graph import Node

_MOST_RETRACINGS = 256  # from one visit to a base
_MOST_SIDE_BY_SIDE = 6  # sides that cannot join, in one turn
_AT_ONCE = -1.0  # a position


@dataclass
class Waiting:
    """A side that is to go on later."""

    position: Position
    stop: Stop
    point: Point
    side: bool
    arrival: Stretch | None  # at the fork that it leaves, or its own at a meeting; None at a base
    facts: Mapping[Node, bool]
    stamps: Hashable
    onward: Onward
    name: Hashable
    state: State
    checkpoint: Checkpoint
    undo_progress: Callable[[], None]
    way: dict[Point, bool] = field(default_factory=dict)  # from a base to an open side
    retracings: int = 0

    @property
    def is_open(self) -> bool:
        """A join drops what followed it."""
        return self.arrival is None or (self.arrival in self.point.arrivals and self.side not in self.point.sides)


class Resumer:
    """Of one run. A side that it gives up stays open, and gets a run of its own."""

    def __init__(self, trail: Trail, meetings: Meetings, resumption: Resumption, check: Callable[[], None]) -> None:
        """`check` raises if nothing of this run may be kept."""
        self._trail, self._meetings, self._resumption, self._check = trail, meetings, resumption, check
        self._waiting: dict[tuple[int, int], list[Waiting]] = defaultdict(list)  # by the ids of frame and code
        self._bases: dict[tuple[int, int], Waiting] = {}
        self._last_stops: dict[tuple[int, int], Stop] = {}
        self._resumed: Waiting | None = None
        self._has_waited = False
        self.jump: Jump | None = None

    def check(self) -> None:
        if self._has_waited and sees_lifetimes(tracing.required().tracer.heap):
            self._resumption.is_allowed = False
            raise Restart

    def put_off(self, fork: Fork, spot: Spot, exit_arrival: Stretch | None) -> None:
        """Keeps the side that the run does not take. If that leaves a loop, it has arrived at a meeting already."""
        frame, onward, side = _caller(spot), spot.onward, not self._trail.side
        assert onward
        if not self._resumption.allows(frame.f_code, self._trail):
            return
        stop = stops_of(frame.f_code)[onward.place]
        if exit_arrival is None:
            facts = self._trail.oracle.facts | {fork.condition: side}
            self._keep(stop.position, stop, fork.arrivals[0], side, facts, spot, self._meetings.described(spot))
        elif not any(other.point is exit_arrival.target for other in self._of(frame)):
            position = onward.last + 0.75, onward.place  # after the loop's next turn
            self._keep(position, stop, exit_arrival, True, exit_arrival.facts, spot, self._meetings.described(spot))

    def _of(self, frame: FrameType) -> list[Waiting]:
        return self._waiting[_key(frame)]

    def note_open_side(self) -> None:
        """The run has come a long way for this side. If a loop leads here, it is to retrace its steps next time."""
        entry = tracing.required().entries.current
        frame = repeating_caller(entry.frame.f_back) if entry and entry.frame.f_back else None
        if frame and self._resumption.allows(frame.f_code, self._trail) and _key(frame) in self._last_stops:
            self._resumption.add_base(self._last_stops[_key(frame)], self._trail.point)

    def _keep(
        self,
        position: Position,
        stop: Stop,
        arrival: Stretch,
        side: bool,
        facts: Mapping[Node, bool],
        spot: Spot,
        state: State,
    ) -> None:
        waiting = Waiting(position, stop, arrival.target, side, arrival, dict(facts), *self._saved(spot, state))
        self._of(_caller(spot)).append(waiting)

    def _saved(
        self, spot: Spot, state: State
    ) -> tuple[Hashable, Onward, Hashable, State, Checkpoint, Callable[[], None]]:
        assert spot.onward
        held = held_by_callers(spot.entry.frame, spot.onward)
        checkpoint = Checkpoint(held, self._meetings.survey(spot), tracing.required().tracer)
        self._has_waited = True
        return self._trail.last_stamps, spot.onward, spot.name, state, checkpoint, self._saved_progress()

    def _keep_base(self, stop: Stop, entry: Entry, retracings: int) -> None:
        trail, spot = self._trail, Spot("stop", entry, stop.onward, None, None)
        with oracle.building(), contextlib.suppress(Unknown):
            trail.stamps()
            facts, saved = dict(trail.oracle.facts), self._saved(spot, self._meetings.described(spot))
            base = Waiting((_AT_ONCE, 0), stop, trail.point, trail.side, None, facts, *saved)
            base.retracings, self._bases[_key(_caller(spot))] = retracings, base

    def _plan_retracing(self, frame: FrameType) -> None:
        """Lets the frame's base wait, if a call since then has left a side open."""
        trail, base = self._trail, self._bases.pop(_key(frame), None)
        if base is None or (start := base.point.sides.get(base.side)) is None or trail.known:
            return
        taken = {(other.point, other.side) for waiting in self._waiting.values() for other in waiting}
        if way := way_to_open_side(start, {*taken, (trail.point, trail.side)}):
            self._resumption.retracings_left -= 1
            if base.retracings < _MOST_RETRACINGS:
                self._of(frame).append(dataclasses.replace(base, way=way, retracings=base.retracings + 1))
            else:
                self._resumption.failures[id(frame.f_code)] += 1

    def _saved_progress(self) -> Callable[[], None]:
        trail, run, stops = self._trail, tracing.required(), self._trail.stops
        before, undo_turns = (
            (trail.questions.copy(), run.clock.readings, dict(run.hook_notes)),
            trail.guide.loops.saved(),
        )

        def undo() -> None:
            trail.questions, run.clock.readings, run.hook_notes = before
            trail.stops = stops
            undo_turns()

        return undo

    def at_stop(self, stop: Stop) -> bool:
        """Tells whether the frame is to jump."""
        entry = tracing.required().entries.current
        assert entry and entry.frame.f_back
        trail, frame, resumed = self._trail, entry.frame.f_back, self._resumed
        self._last_stops[_key(frame)], self._resumed, self.jump = stop, None, None
        if resumed:
            with oracle.building():
                self._confirm(resumed, Spot("stop", entry, resumed.onward, None, None))
        if resumed and resumed.way:
            self._keep_base(stop, entry, resumed.retracings)
            return False
        has_passed = resumed and isinstance(resumed.point, Meeting) and resumed.point.kind == "stop"
        if (not has_passed and self._lets_others_catch_up(stop, entry)) or self._leaves_used_up_loop(stop, entry):
            return True
        is_base = not trail.known and self._resumption.is_base(stop, frame.f_code)
        if is_base and self._resumption.allows(frame.f_code, trail):
            self._keep_base(stop, entry, 0)
        return False

    def _leaves_used_up_loop(self, stop: Stop, entry: Entry) -> bool:
        """This path ends, and the run goes on with one that waits. Else each entry of a loop would cost a run."""
        trail, frame = self._trail, entry.frame.f_back
        assert frame
        loop = trail.guide.loops.used_up_at(frame, stop.place)
        if loop is None or trail.known or not (waiting := self._of(frame)):
            return False
        with oracle.building(), contextlib.suppress(Unknown):
            self._check()
            trail.stamps()
            held = held_by_callers(entry.frame, stop.onward)
            while waiting:
                waiting.remove(first := min(waiting, key=lambda other: other.position))
                if jump := self._jump_to(first, held):
                    try:
                        trail.guide.loops.begin_turn(loop)
                    except OutOfTurns as cut:
                        trail.go_to(End.at_capacity(cut.with_traceback(None)))
                    self._resume(first, held, jump)
                    return True
        return False

    def _lets_others_catch_up(self, stop: Stop, entry: Entry) -> bool:
        trail, frame = self._trail, entry.frame.f_back
        assert frame
        trail.stops += 1
        self._plan_retracing(frame)
        known, waiting = trail.known, self._of(frame)
        if known:
            is_meeting = (
                known.stops == trail.stops and isinstance(known.target, Meeting) and known.target.kind == "stop"
            )
        else:
            is_landmark = stop in self._resumption.landmarks and trail.guide.may_join
            is_meeting = is_landmark or any(other.position <= stop.position for other in waiting)
        if not is_meeting:
            return False
        with oracle.building():
            self._check()
            stamps = (*trail.stamps(), *trail.guide.loops.turns_after_leaving(frame, stop.onward.whiles))
            name = next((other.name for other in waiting if other.position == stop.position), object())
            try:
                return self._meet(stop, Spot("stop", entry, stop.onward, stamps, name))
            except Unknown:
                waiting.clear()
                return False

    def _meet(self, stop: Stop, spot: Spot) -> bool:
        trail, meetings, waiting = self._trail, self._meetings, self._of(_caller(spot))
        meetings.follow_plan(spot)
        if trail.known:
            meetings.join(spot)
            return False
        source, side = trail.point, trail.side
        state, held = meetings.arrive(spot), held_by_callers(spot.entry.frame, spot.onward)
        for first in sorted((other for other in waiting if other.position <= stop.position), key=lambda x: x.position):
            is_here = first.position == stop.position and isinstance(first.point, Meeting)
            has_parted = is_here and first.point is not trail.point and first.is_open
            if has_parted and not stop.ends_turn and len(waiting) <= _MOST_SIDE_BY_SIDE:
                continue  # it may yet join at a later stop
            waiting.remove(first)
            self._resumption.partings[id(_caller(spot).f_code)] += has_parted
            if not is_here and (jump := self._jump_to(first, held)):
                waiting[:] = [other for other in waiting if other.point is not trail.point]
                with contextlib.suppress(Unknown):
                    self._keep(stop.position, stop, source.sides[side], True, trail.oracle.facts, spot, state)
                self._resume(first, held, jump)
                return True
        meetings.take_joined(state)
        return False

    def _jump_to(self, target: Waiting, held: list[Held]) -> Jump | None:
        """None where the side is gone, or its state cannot come back."""
        here, stack = held[0].frame, target.checkpoint.stack
        flow, now = flow_of(here.frame.f_code), here.waiting()
        handlers = flow.handlers(here.place)
        if (
            not target.is_open
            or target.stamps != self._trail.last_stamps
            or handlers != flow.handlers(target.stop.place)
        ):
            return None
        pairs = enumerate(zip(now, stack, strict=False))
        kept = next((depth for depth, (a, b) in pairs if a is not b), min(len(now), len(stack)))
        # A handler's part of the stack holds what a `with` or an `except` has yet to undo.
        is_plain = kept >= flow.handler_base(here.place) and not any(x is EMPTY for x in (*now[kept:], *stack[kept:]))
        return Jump(target.stop.place, stack, kept) if is_plain and target.checkpoint.is_within_reach(held) else None

    def _resume(self, target: Waiting, held: list[Held], jump: Jump) -> None:
        target.checkpoint.restore(held)
        target.undo_progress()
        self._trail.point, self._trail.side, self._trail.way = target.point, target.side, dict(target.way)
        self._trail.oracle.know_only(target.facts)
        self._resumed, self.jump = target, jump

    def _confirm(self, resumed: Waiting, spot: Spot) -> None:
        with contextlib.suppress(Unknown):
            state = self._meetings.described(spot)
            if state.is_same_as(resumed.state) and self._trail.stamps() == resumed.stamps:
                if not resumed.way and isinstance(resumed.point, Fork):
                    self._trail.guide.loops.note_side(resumed.point.place, resumed.side)
                elif not resumed.way:
                    self._meetings.take_joined(state)
                return
        self._resumption.failures[id(_caller(spot).f_code)] += 1
        raise Rerun


def _key(frame: FrameType) -> tuple[int, int]:
    return id(frame), id(frame.f_code)


def _caller(spot: Spot) -> FrameType:
    assert spot.entry.frame.f_back
    return spot.entry.frame.f_back
