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
from stillgraph.exporters.from_torch.capture.callers import Held, Unknown, held_by_callers
from stillgraph.exporters.from_torch.capture.clock import Clock
from stillgraph.exporters.from_torch.capture.draws import Draws
from stillgraph.exporters.from_torch.capture.exits import Exit, exit_at
from stillgraph.exporters.from_torch.capture.flow import flow_of
from stillgraph.exporters.from_torch.capture.layouts import layout_of
from stillgraph.exporters.from_torch.capture.loops import Loops
from stillgraph.exporters.from_torch.capture.merge import Outcome, failure
from stillgraph.exporters.from_torch.capture.merging import lists
from stillgraph.exporters.from_torch.capture.merging.advice import Adviser
from stillgraph.exporters.from_torch.capture.merging.lists import DataList
from stillgraph.exporters.from_torch.capture.merging.replacing import follow_plan
from stillgraph.exporters.from_torch.capture.merging.sketches import sketch_of
from stillgraph.exporters.from_torch.capture.merging.survey import Survey
from stillgraph.exporters.from_torch.capture.points import End, Fork, Meeting, Point, Stretch
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.exporters.from_torch.capture.tracer import Tracer
from stillgraph.exporters.from_torch.capture.turns import OutOfTurns
from stillgraph.exporters.from_torch.oracle import Oracle
from stillgraph.exporters.from_torch.tracing import Tracing
from stillgraph.rewrites.ir.graph import Node, current

_RIVALS = 8  # the latest that a new meeting is compared with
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
    may_join: bool
    adviser: Adviser | None
    joins_constants: bool
    loops: Loops


class Run:
    def __init__(
        self, guide: Guide, watcher: Watcher, draws: Draws, redirector: redirect.Redirector, clock: Clock
    ) -> None:
        self._guide, self._watcher, self._draws = guide, watcher, draws
        self._point, self._side = guide.start, True
        self._plan = guide.adviser.plan if guide.adviser else {}
        self._tracer, self._oracle = Tracer(watcher.heap), Oracle(self._choose, guide.loops.note_question)
        self._entries = entries.Entries(self._on_enter, self._on_answer)
        self._tracing = Tracing(
            self._oracle, self._entries, self._tracer, redirector, guide.loops, clock, bool(self._plan)
        )
        self._unseen_changes = watcher.unseen_changes
        self._last_unseen_change: Hashable = None
        self._stamps_before: tuple[Hashable, ...] = ()  # the latest fork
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
            outline, leaves = Outline.of(returned)
            if any(type(leaf) is DataList and lists.may_hold_tensors(leaf) for leaf in leaves):
                raise Unsupported("The model returns a list of tensors whose length depends on the data.")
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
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
        around = self._guide.loops.note_question()
        self._stamps_before = self._stamps()
        stamps = (*self._stamps_before, *(loop.turn for loop in around))
        obstacle = ""
        if entry and not entry.has_met:
            entry.has_met = True
            try:
                self._meet(entry, stamps, (place, self._questions[place], stamps))
            except Unknown as unknown:
                obstacle = str(unknown)
        if entry:
            entry.questions += 1
        self._count_question(place)
        known = self._point.sides.get(self._side)
        fork = known.target if known else Fork(condition, line, place, obstacle)
        if not isinstance(fork, Fork) or fork.condition is not condition:
            raise Unrepeatable(line)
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

    def _frames(self, entry: entries.Entry, leaving: Exit | None) -> tuple[list[Held], tuple[Any, ...]]:
        """What the frames hold, and the call that they wait for."""
        if entry.effects != self._effects:
            raise Unknown("the branch is inside a call that has changed something already")
        return held_by_callers(entry.frame, leaving), () if leaving else (entry.call[0].__code__, *entry.call[1:])

    def _survey(self, entry: entries.Entry, leaving: Exit | None = None) -> Survey:
        held, call = self._frames(entry, leaving)
        return Survey(held, [*call, *state.beside_frames(self._watcher.heap, self._tracer.real)], self._tracer)

    def _state(self, entry: entries.Entry, stamps: Hashable, leaving: Exit | None) -> tuple[state.State, Hashable]:
        """With the key under which it meets others."""
        held, call = self._frames(entry, leaving)
        everything = [*(part for frame in held for part in frame.parts()), *call]
        found = state.snapshot(everything, self._watcher.heap, self._tracer.real, self._tracer.modes)
        constants = () if self._guide.joins_constants else [x if x.is_constant else None for x in found.values]
        return found, (found.key, stamps, tuple(constants))

    def _meet(self, entry: entries.Entry, stamps: Hashable, spot: Hashable) -> None:
        """Passes the meeting before a fork. Where paths have joined there, the call starts again on their values."""
        if self._plan:
            follow_plan(self._plan, lambda: self._survey(entry))
        if self._join(entry, stamps, spot, None):
            raise entries.Retry

    def _join(self, entry: entries.Entry, stamps: Hashable, spot: Hashable, leaving: Exit | None) -> bool:
        """Tells whether the stand-ins have got the values of several paths."""
        known, source = self._point.sides.get(self._side), self._point
        if known and not (isinstance(known.target, Meeting) and known.target.is_exit == bool(leaving)):
            return False
        if known and len(known.target.arrivals) == 1:
            self._advise(known.target, source, spot, entry, leaving, is_new=False)
            self._pass(known.target)
            return False
        found, key = self._state(entry, stamps, leaving)
        meeting = known.target if known else self._guide.meeting_for(key, source)
        assert isinstance(meeting, Meeting)
        if meeting.key != key:
            raise Unrepeatable(current_line())
        meeting.is_exit = bool(leaving)
        self._advise(meeting, source, spot, entry, leaving, is_new=not meeting.arrivals)
        self._pass(meeting, found.values)
        if len(meeting.arrivals) == 1:
            return False
        values, facts = meeting.joined = meeting.joined or _joined(meeting)
        found.assign(values)
        self._oracle.know_only(facts)
        return True

    def _advise(
        self, meeting: Point, source: Point, spot: Hashable, entry: entries.Entry, leaving: Exit | None, is_new: bool
    ) -> None:
        """Shows the adviser the state at a meeting."""
        adviser = self._guide.adviser
        if adviser is None or not self._guide.may_join:
            return
        assert isinstance(meeting, Meeting)
        rivals = adviser.rivals(spot, meeting) if is_new else []
        if adviser.is_sketching and meeting.sketch is None:
            meeting.sketch = sketch_of(self._survey(entry, leaving))
        if rivals and meeting.sketch:
            others = points.not_behind(rivals[-_RIVALS:], source)
            adviser.compare(meeting.sketch, [other.sketch for other in others if other.sketch])

    def _on_answer(self, entry: entries.Entry, answer: bool) -> None:
        """Each side that leaves a loop leads straight to a meeting, also the one that this run does not take."""
        caller, fork = entry.frame.f_back, self._point
        assert caller is not None and isinstance(fork, Fork)
        place = flow_of(caller.f_code).place_at(caller.f_lasti)
        for truth in (not answer, answer):
            if leaving := exit_at(caller.f_code, place, truth):
                with oracle.building(), contextlib.suppress(Unknown):
                    left = [self._guide.loops.known_while(caller, number) for number in leaving.whiles]
                    turns = [loop.turn for loop in self._guide.loops.around() if all(loop is not x for x in left)]
                    stamps = (*self._stamps_before, *turns)
                    spot = fork.place[1:], id(caller.f_code), leaving.place, stamps
                    if truth == answer:
                        self._join(entry, stamps, spot, leaving)
                    elif self._guide.may_join and (not self._side) not in fork.sides:
                        self._add_exit(fork, entry, stamps, spot, leaving)

    def _add_exit(self, fork: Fork, entry: entries.Entry, stamps: Hashable, spot: Hashable, leaving: Exit) -> None:
        """A truth test changes nothing, so a run that took the other side would arrive in this state."""
        found, key = self._state(entry, stamps, leaving)
        meeting, side = self._guide.meeting_for(key, fork), not self._side
        meeting.is_exit = True
        self._advise(meeting, fork, spot, entry, leaving, is_new=not meeting.arrivals)
        facts = self._oracle.facts | {fork.condition: side}
        self._guide.add(Stretch(fork, side, meeting, set(), [], found.values, facts))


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
