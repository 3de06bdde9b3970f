"""One run of the model along one path."""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph._base.errors import first_line
from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason, Refused, Unsupported
from stillgraph._torch import frames
from stillgraph._torch.frames import current_line
from stillgraph._torch.state.watch import Watcher
from stillgraph._torch.trees import Call, Outline
from stillgraph.exporters.from_torch import oracle, tracing
from stillgraph.exporters.from_torch.capture import blame, entries, points, redirect, state
from stillgraph.exporters.from_torch.capture.callers import Unknown, held_by_callers
from stillgraph.exporters.from_torch.capture.draws import Draws
from stillgraph.exporters.from_torch.capture.layouts import layout_of
from stillgraph.exporters.from_torch.capture.loops import Loops
from stillgraph.exporters.from_torch.capture.merge import Outcome, failure
from stillgraph.exporters.from_torch.capture.points import End, Fork, Meeting, Point, Stretch
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.exporters.from_torch.capture.tracer import Tracer
from stillgraph.exporters.from_torch.capture.turns import OutOfTurns
from stillgraph.exporters.from_torch.oracle import Oracle
from stillgraph.exporters.from_torch.tracing import Tracing
from stillgraph.rewrites.ir.graph import Node, current

_MOST_QUESTIONS = 4096  # at one place in one run, for loops whose turns are not counted


class Unrepeatable(Refused):
    def __init__(self, line: SourceLine | None) -> None:
        super().__init__(
            "The model did something else here when it was run again on the same path.",
            "It keeps state that cannot be put back, or reads a clock: remove that, or hook it.",
            line,
        )


@dataclass(frozen=True)
class Guide:
    """Leads a run through the known paths, and takes what is new."""

    start: Point
    choose: Callable[[Fork], bool]
    add: Callable[[Stretch], None]
    meeting_for: Callable[[Hashable, Point], Meeting]
    joins_constants: bool
    loops: Loops


class Run:
    def __init__(self, guide: Guide, watcher: Watcher, draws: Draws, redirector: redirect.Redirector) -> None:
        self._guide, self._watcher, self._draws = guide, watcher, draws
        self._point, self._side = guide.start, True
        self._tracer, self._oracle = Tracer(watcher.heap), Oracle(self._choose)
        self._entries = entries.Entries(self._on_enter)
        self._tracing = Tracing(self._oracle, self._entries, self._tracer, redirector, guide.loops)
        self._unseen_changes = watcher.unseen_changes
        self._last_unseen_change: Hashable = None
        self._questions: Counter[Hashable] = Counter()

    def to_end(self, model: Callable[..., Any], call: Call, inputs: list[Node]) -> End:
        current().built = []
        with tracing.activated(self._tracing), _default_dtype_kept():
            stand_ins = [Traced.holding(x, t.device, layout_of(t)) for x, t in zip(inputs, call.tensors, strict=True)]
            try:
                end = contextvars.copy_context().run(self._returned, model, *call.with_tensors(stand_ins))
            except (Exception, Unsupported) as error:
                end = _raised(self._entries.refusal or error)
            if self._watcher.was_displaced:
                raise Refused(
                    "Python's profiling hook was replaced while the model ran, and the export needs it.",
                    "Do not start a profiler inside the model.",
                ) from end.error
            self._check()
        if known := self._point.sides.get(self._side):
            if not isinstance(known.target, End):
                forks = (
                    point for point in (*points.following(known.target)[::-1], self._point) if isinstance(point, Fork)
                )
                raise Unrepeatable(next((fork.line for fork in forks), None))
            return known.target
        self._pass(end)
        return end

    def overwritten_storages(self) -> list[int]:
        return self._tracer.real.overwritten_storages()

    def _returned(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        with self._tracer.in_force(), self._watcher.watching():
            returned = frames.call_model(model, args, kwargs)
        self._entries.check()
        with oracle.building():
            outline, tensors = Outline.of(returned)
            return End(Outcome([self._tracer.real.node(tensor) for tensor in tensors], {}), outline)

    def _check(self) -> None:
        """Before anything of this run is kept."""
        if self._entries.abandoned:
            raise self._entries.abandoned
        redirect.apply_pending()
        if self._watcher.heap.is_stale:
            raise redirect.Restart
        self._draws.check()

    def _on_enter(self) -> int:
        self._draws.check()
        return self._effects

    @property
    def _effects(self) -> int:
        return self._tracer.writes + self._watcher.calls

    def _pass(self, target: Point, values: tuple[Node, ...] = ()) -> None:
        """Goes on to `target`, and tells the guide if the way there is new."""
        space, failures = current(), self._oracle.failures
        turns = self._guide.loops.pass_point(space.built)
        if self._side not in self._point.sides:
            facts = dict(self._oracle.facts) if isinstance(target, Meeting) else {}
            self._guide.add(Stretch(self._point, self._side, target, set(space.built), failures, values, facts, turns))
        space.built, self._oracle.failures = [], []
        self._point, self._side = target, True

    def _choose(self, condition: Node) -> bool:
        self._entries.check()
        self._check()
        line, entry = current_line(), self._entries.current
        place = tuple([(id(frame.f_code), frame.f_lineno) for frame in frames.model_frames()])
        around = self._guide.loops.around()
        for loop in reversed(around):
            self._guide.loops.limits.note_on_data(loop.line)
        stamps = (*self._stamps(), *(loop.turn for loop in around))
        obstacle = ""
        if entry and not entry.has_asked:
            entry.has_asked = True
            try:
                self._meet(entry, stamps)
            except Unknown as unknown:
                obstacle = str(unknown)
        self._count_question(place)
        known = self._point.sides.get(self._side)
        fork = known.target if known else Fork(condition, line, place, obstacle)
        if not isinstance(fork, Fork) or fork.condition is not condition:
            raise Unrepeatable(current_line())
        self._pass(fork)
        self._side = self._guide.choose(fork)
        for loop in around[:1]:
            loop.sides[place] = self._side
        return self._side

    def _stamps(self) -> tuple[Hashable, ...]:
        """When this run last changed what cannot be compared. Equal stamps are from before two paths parted."""
        now = self._point, self._side
        if self._watcher.unseen_changes != self._unseen_changes:
            self._unseen_changes, self._last_unseen_change = self._watcher.unseen_changes, now
        return self._last_unseen_change, *self._watcher.heap.stamps(now)

    def _count_question(self, place: Hashable) -> None:
        self._questions[place] += 1
        if self._questions[place] > _MOST_QUESTIONS:
            raise Refused(
                f"This line branches on the data more than {_MOST_QUESTIONS:,} times in one call.",
                "Write the loop as a `while`, which gets a capacity, or replace the function with a hook.",
                current_line(),
            )

    def _meet(self, entry: entries.Entry, stamps: Hashable) -> None:
        """Passes the meeting before a fork. Where paths have joined there, the call starts again on their values."""
        known = self._point.sides.get(self._side)
        if known and not isinstance(known.target, Meeting):
            return
        if known and len(known.target.arrivals) == 1:
            self._pass(known.target)
            return
        if entry.effects != self._effects:
            raise Unknown("the branch is inside a call that has changed something already")
        held = (*held_by_callers(entry.frame), entry.call[0].__code__, *entry.call[1:])
        found = state.snapshot(held, self._watcher.heap, self._tracer.real, self._tracer.modes)
        constants = () if self._guide.joins_constants else [x if x.is_constant else None for x in found.values]
        key = found.key, stamps, tuple(constants)
        meeting = known.target if known else self._guide.meeting_for(key, self._point)
        assert isinstance(meeting, Meeting)
        if meeting.key != key:
            raise Unrepeatable(current_line())
        self._pass(meeting, found.values)
        if len(meeting.arrivals) > 1:
            values, facts = meeting.joined = meeting.joined or _joined(meeting)
            found.assign(values)
            self._oracle.know_only(facts)
            raise entries.Retry


def _joined(meeting: Meeting) -> tuple[list[Node], dict[Node, bool]]:
    first, *others = (arrival.facts for arrival in meeting.arrivals)
    facts = {fact: side for fact, side in first.items() if all(other.get(fact) is side for other in others)}
    return points.joined_values(meeting), facts


@contextlib.contextmanager
def _default_dtype_kept() -> Iterator[None]:
    dtype = torch.get_default_dtype()
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)


def _raised(error: BaseException) -> End:
    if isinstance(error, Refused):
        raise error
    if isinstance(error, OutOfTurns):
        return End(Outcome(None, {}), cut=error)
    if isinstance(error, Exception) and blame.is_from_stand_in(error):
        error = blame.as_refusal(error)
    if isinstance(error, Unsupported):
        error.line = error.line or frames.line_of(error)
        reason = Reason("branch", error.line, f"this path is not in the graph. {error.problem}")
    else:
        reason = Reason("check", frames.line_of(error), f"the model raises {first_line(error)}")
    return End(failure(reason), error=error)
