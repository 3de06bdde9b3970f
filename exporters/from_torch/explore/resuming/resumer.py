"""Decides at each stop which side of a frame's branches goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import cast

from stillgraph._base import scoped
from stillgraph._python.callers import FrameState, HiddenState
from stillgraph._python.exits import Continuation
from stillgraph._python.jumps import Jump, Position, Stop, jump_from, stops_of
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.entries import Entry
from stillgraph.exporters.from_torch.control.restarts import Rerun, Restart, Topic
from stillgraph.exporters.from_torch.control.turns import OutOfTurns
from stillgraph.exporters.from_torch.dispatch.clock import Clock
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore.joins import Joiner, Location
from stillgraph.exporters.from_torch.explore.layers import Resumer, Resuming
from stillgraph.exporters.from_torch.explore.points import Edge, End, Fork, JoinPoint, Point
from stillgraph.exporters.from_torch.explore.resuming.checkpoints import Checkpoint, sees_lifetimes
from stillgraph.exporters.from_torch.explore.resuming.policy import ResumePolicy
from stillgraph.exporters.from_torch.explore.resuming.retracing import repeating_caller, way_to_open_side
from stillgraph.exporters.from_torch.explore.states import State
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir.graph import Node

_MOST_RETRACINGS = 256  # from one visit to a base
_MOST_SIDE_BY_SIDE = 6  # sides that cannot join, in one turn
_AT_ONCE = -1.0  # a position


@dataclass
class PendingSide:
    """A side that is to go on later."""

    position: Position
    stop: Stop
    point: Point
    side: bool
    arrival: Edge | None  # at the fork that it leaves, or its own at a join point; None at a base
    facts: Mapping[Node, bool]
    stamps: Hashable
    continuation: Continuation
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


class _ResumerStop(Stop):
    @entries.entry
    def __bool__(self) -> bool:
        entry = entries.current()
        return bool(entry and entry.frame is sys._getframe(1) and _resumer().at_stop(self))

    def next_jump(self) -> Jump:
        jump = _resumer().jump
        assert jump
        return jump


def _resumer() -> StopResumer:
    return cast(StopResumer, scoped.get(Resumer))


class ResumingAtStops(ResumePolicy, Resuming):
    """The layer of resuming."""

    def __init__(self) -> None:
        super().__init__(_ResumerStop)

    def resumer_for(self, joiner: Joiner, check: Callable[[], None]) -> Resumer:
        return StopResumer(joiner, self, check)


class StopResumer(Resumer):
    """The sides that one run has put off, and the jumps to them. One that it gives up gets a run of its own."""

    def __init__(self, joiner: Joiner, policy: ResumePolicy, check: Callable[[], None]) -> None:
        self._cursor, self._joiner, self._policy, self._check = joiner.cursor, joiner, policy, check
        self._waiting: dict[tuple[int, int], list[PendingSide]] = defaultdict(list)  # by the ids of frame and code
        self._bases: dict[tuple[int, int], PendingSide] = {}
        self._last_stops: dict[tuple[int, int], Stop] = {}
        self._resumed: PendingSide | None = None
        self._has_waited = False
        self.jump: Jump | None = None

    def check(self) -> None:
        if self._has_waited and sees_lifetimes(scoped.get(Tracer).heap):
            self._policy.is_allowed = False
            raise Restart(Topic.JOINS, "the model can tell when objects are freed, so no run may resume")

    def put_off(self, fork: Fork, location: Location, exit_arrival: Edge | None) -> None:
        frame, continuation, side = location.entry.caller, location.continuation, not self._cursor.side
        assert continuation
        if not self._policy.allows(frame.f_code, self._cursor):
            return
        stop = stops_of(frame.f_code)[continuation.index]
        if exit_arrival is None:
            facts = self._cursor.oracle.facts | {fork.condition: side}
            self._keep(stop.position, stop, fork.arrivals[0], side, facts, location, self._joiner.described(location))
        elif not any(other.point is exit_arrival.target for other in self._of(frame)):
            position = continuation.last + 0.75, continuation.index  # after the loop's next turn
            self._keep(
                position, stop, exit_arrival, True, exit_arrival.facts, location, self._joiner.described(location)
            )

    def will_resume(self, point: Point) -> bool:
        return any(other.point is point for waiting in self._waiting.values() for other in waiting)

    def _of(self, frame: FrameType) -> list[PendingSide]:
        return self._waiting[_key(frame)]

    def note_open_side(self) -> None:
        """The run has come a long way for this side. If a loop leads here, it is to retrace its steps next time."""
        entry = entries.current()
        frame = repeating_caller(entry.caller) if entry else None
        if frame and self._policy.allows(frame.f_code, self._cursor) and _key(frame) in self._last_stops:
            self._policy.add_base(self._last_stops[_key(frame)], self._cursor.point)

    def _keep(
        self,
        position: Position,
        stop: Stop,
        arrival: Edge,
        side: bool,
        facts: Mapping[Node, bool],
        location: Location,
        state: State,
    ) -> None:
        waiting = PendingSide(position, stop, arrival.target, side, arrival, dict(facts), *self._saved(location, state))
        self._of(location.entry.caller).append(waiting)

    def _saved(
        self, location: Location, state: State
    ) -> tuple[Hashable, Continuation, Hashable, State, Checkpoint, Callable[[], None]]:
        assert location.continuation
        held = location.entry.frame_states(location.continuation)
        checkpoint = Checkpoint(held, self._joiner.survey(location), scoped.get(Tracer))
        self._has_waited = True
        return self._cursor.last_stamps, location.continuation, location.name, state, checkpoint, self._saved_progress()

    def _keep_base(self, stop: Stop, entry: Entry, retracings: int) -> None:
        cursor, location = self._cursor, Location("stop", entry, stop.continuation, None, None)
        with oracle.building(), contextlib.suppress(HiddenState):
            cursor.stamps()
            facts, saved = dict(cursor.oracle.facts), self._saved(location, self._joiner.described(location))
            base = PendingSide((_AT_ONCE, 0), stop, cursor.point, cursor.side, None, facts, *saved)
            base.retracings, self._bases[_key(location.entry.caller)] = retracings, base

    def _plan_retracing(self, frame: FrameType) -> None:
        """Lets the frame's base wait, if a call since then has left a side open."""
        cursor, base = self._cursor, self._bases.pop(_key(frame), None)
        if base is None or (start := base.point.sides.get(base.side)) is None or cursor.known:
            return
        taken = {(other.point, other.side) for waiting in self._waiting.values() for other in waiting}
        if way := way_to_open_side(start, {*taken, (cursor.point, cursor.side)}):
            self._policy.retracings_left -= 1
            if base.retracings < _MOST_RETRACINGS:
                self._of(frame).append(dataclasses.replace(base, way=way, retracings=base.retracings + 1))
            else:
                self._policy.failures[id(frame.f_code)] += 1

    def _saved_progress(self) -> Callable[[], None]:
        cursor, clock, run = self._cursor, scoped.get(Clock), scoped.get(entries.Entries)
        before = cursor.questions.copy(), cursor.stops, clock.readings, dict(run.notes)
        undo_turns = cursor.guide.loops.saved()

        def undo() -> None:
            cursor.questions, cursor.stops, clock.readings, run.notes = before
            undo_turns()

        return undo

    def at_stop(self, stop: Stop) -> bool:
        """Tells whether the frame is to jump."""
        entry = entries.current()
        assert entry
        cursor, frame, resumed = self._cursor, entry.caller, self._resumed
        self._last_stops[_key(frame)], self._resumed, self.jump = stop, None, None
        if resumed:
            with oracle.building():
                self._confirm(resumed, Location("stop", entry, resumed.continuation, None, None))
        if resumed and resumed.way:
            self._keep_base(stop, entry, resumed.retracings)
            return False
        has_passed = resumed and isinstance(resumed.point, JoinPoint) and resumed.point.kind == "stop"
        if (not has_passed and self._lets_others_catch_up(stop, entry)) or self._leaves_used_up_loop(stop, entry):
            return True
        is_base = not cursor.known and self._policy.is_base(stop, frame.f_code)
        if is_base and self._policy.allows(frame.f_code, cursor):
            self._keep_base(stop, entry, 0)
        return False

    def _leaves_used_up_loop(self, stop: Stop, entry: Entry) -> bool:
        """This path ends, and the run goes on with one that waits. Else each entry of a loop would cost a run."""
        cursor, frame = self._cursor, entry.caller
        loop = cursor.guide.loops.used_up_at(frame, stop.index)
        if loop is None or cursor.known or not (waiting := self._of(frame)):
            return False
        with oracle.building(), contextlib.suppress(HiddenState):
            self._check()
            cursor.stamps()
            held = entry.frame_states(stop.continuation)
            while waiting:
                waiting.remove(first := min(waiting, key=lambda other: other.position))
                if jump := self._jump_to(first, held):
                    try:
                        cursor.guide.loops.begin_turn(loop)
                    except OutOfTurns as cut:
                        cursor.go_to(End.at_capacity(cut.with_traceback(None)))
                    self._resume(first, held, jump)
                    return True
        return False

    def _lets_others_catch_up(self, stop: Stop, entry: Entry) -> bool:
        cursor, frame = self._cursor, entry.caller
        cursor.stops += 1
        self._plan_retracing(frame)
        known, waiting = cursor.known, self._of(frame)
        if known:
            is_join_point = (
                known.stops == cursor.stops and isinstance(known.target, JoinPoint) and known.target.kind == "stop"
            )
        else:
            is_landmark = stop in self._policy.landmarks and cursor.guide.may_join
            is_join_point = is_landmark or any(other.position <= stop.position for other in waiting)
        if not is_join_point:
            return False
        with oracle.building():
            self._check()
            stamps = (*cursor.stamps(), *cursor.guide.loops.turns_after_leaving(frame, stop.continuation.whiles))
            name = next((other.name for other in waiting if other.position == stop.position), object())
            try:
                return self._meet(stop, Location("stop", entry, stop.continuation, stamps, name))
            except HiddenState:
                waiting.clear()
                return False

    def _meet(self, stop: Stop, location: Location) -> bool:
        cursor, joiner, waiting = self._cursor, self._joiner, self._of(location.entry.caller)
        joiner.prepare(location)
        if cursor.known:
            joiner.join(location)
            return False
        source, side = cursor.point, cursor.side
        state, held = joiner.arrive(location), location.entry.frame_states(location.continuation)
        for first in sorted((other for other in waiting if other.position <= stop.position), key=lambda x: x.position):
            is_here = first.position == stop.position and isinstance(first.point, JoinPoint)
            has_parted = is_here and first.point is not cursor.point and first.is_open
            if has_parted and not stop.ends_turn and len(waiting) <= _MOST_SIDE_BY_SIDE:
                continue  # it may yet join at a later stop
            waiting.remove(first)
            self._policy.partings[id(location.entry.caller.f_code)] += has_parted
            if not is_here and (jump := self._jump_to(first, held)):
                waiting[:] = [other for other in waiting if other.point is not cursor.point]
                with contextlib.suppress(HiddenState):
                    self._keep(stop.position, stop, source.sides[side], True, cursor.oracle.facts, location, state)
                self._resume(first, held, jump)
                return True
        joiner.take_joined(state)
        return False

    def _jump_to(self, target: PendingSide, held: list[FrameState]) -> Jump | None:
        """None where the side is gone, or its state cannot come back."""
        if not target.is_open or target.stamps != self._cursor.last_stamps:
            return None
        jump = jump_from(held[0].frame, target.stop, target.checkpoint.stack)
        return jump if jump and target.checkpoint.is_within_reach(held) else None

    def _resume(self, target: PendingSide, held: list[FrameState], jump: Jump) -> None:
        target.checkpoint.restore(held)
        target.undo_progress()
        self._cursor.point, self._cursor.side, self._cursor.way = target.point, target.side, dict(target.way)
        self._cursor.oracle.know_only(target.facts)
        self._resumed, self.jump = target, jump

    def _confirm(self, resumed: PendingSide, location: Location) -> None:
        with contextlib.suppress(HiddenState):
            state = self._joiner.described(location)
            if state.is_same_as(resumed.state) and self._cursor.stamps() == resumed.stamps:
                if not resumed.way and isinstance(resumed.point, Fork):
                    self._cursor.guide.loops.note_side(resumed.point.stack, resumed.side)
                elif not resumed.way:
                    self._joiner.take_joined(state)
                return
        self._policy.failures[id(location.entry.caller.f_code)] += 1
        raise Rerun("it has resumed in another state than it had left")


def _key(frame: FrameType) -> tuple[int, int]:
    return id(frame), id(frame.f_code)
