"""One run of the model along one path."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph._base.errors import first_line
from stillgraph._base.lines import NOWHERE
from stillgraph._base.refusals import Reason, Refused, Unsupported
from stillgraph._torch import frames
from stillgraph._torch.frames import current_line
from stillgraph._torch.state.watch import Watcher, unwatched
from stillgraph._torch.trees import Call, Outline
from stillgraph.exporters.from_torch import oracle, tracing
from stillgraph.exporters.from_torch.capture import blame, budget, comparisons, entries, points, redirect
from stillgraph.exporters.from_torch.capture.arguments import Arguments
from stillgraph.exporters.from_torch.capture.callers import Unknown
from stillgraph.exporters.from_torch.capture.carrying import unread
from stillgraph.exporters.from_torch.capture.carrying.carrier import Carrier
from stillgraph.exporters.from_torch.capture.clock import Clock
from stillgraph.exporters.from_torch.capture.complex_calls import ComplexMemory
from stillgraph.exporters.from_torch.capture.draws import Draws
from stillgraph.exporters.from_torch.capture.exits import Onward, side_of_test
from stillgraph.exporters.from_torch.capture.flow import flow_of
from stillgraph.exporters.from_torch.capture.layouts import layout_of
from stillgraph.exporters.from_torch.capture.meetings import Meetings, Spot
from stillgraph.exporters.from_torch.capture.merge import Outcome, failure
from stillgraph.exporters.from_torch.capture.merging import lists
from stillgraph.exporters.from_torch.capture.merging.lists import DataList
from stillgraph.exporters.from_torch.capture.points import End, Fork
from stillgraph.exporters.from_torch.capture.resuming.resumer import Resumer
from stillgraph.exporters.from_torch.capture.resuming.resumption import Resumption
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.exporters.from_torch.capture.tracer import Tracer
from stillgraph.exporters.from_torch.capture.trail import Guide, Trail, Unrepeatable
from stillgraph.exporters.from_torch.capture.turns import OutOfTurns
from stillgraph.exporters.from_torch.oracle import Oracle
from stillgraph.exporters.from_torch.tracing import Tracing
from stillgraph.rewrites.ir.graph import Node, at, current
from stillgraph.rewrites.planning.ports import Ports


@dataclass(frozen=True)
class Subject:
    """What is captured."""

    model: Callable[..., Any]
    call: Call
    ports: Ports
    carrier: Carrier | None = None  # None if each call starts from the state at export
    is_batched: bool = False
    assumed: Callable[[Node], int | None] = lambda node: None


class Run:
    def __init__(
        self,
        guide: Guide,
        watcher: Watcher,
        draws: Draws,
        redirector: redirect.Redirector,
        clock: Clock,
        resumption: Resumption,
        complex_memory: ComplexMemory,
        arguments: Arguments,
    ) -> None:
        self._guide, self._watcher, self._draws, self._arguments = guide, watcher, draws, arguments
        self._tracer, answers = Tracer(watcher.heap, complex_memory), Oracle(self._choose, guide.loops.note_question)
        self._tracer.on_unseen_change = watcher.note_unseen_change
        self._entries = entries.Entries(self._on_enter, self._on_answer)
        self._trail = Trail(guide, answers, watcher)
        self._meetings = Meetings(self._trail, self._tracer)
        self._resumer = Resumer(self._trail, self._meetings, resumption, self._check_at_point)
        self._trail.on_open_side = self._resumer.note_open_side
        self._tracing = Tracing(
            answers,
            self._entries,
            self._tracer,
            redirector,
            guide.loops,
            self._resumer,
            clock,
            arguments,
            bool(self._meetings.plan),
        )

    def to_end(self, subject: Subject) -> End:
        current().built, self._tracing.is_batched, call = [], subject.is_batched, subject.call
        self._tracing.oracle.assumed = functools.partial(self._assumed, subject)
        if subject.carrier:
            self._tracing.oracle.on_fact = subject.carrier.size_caches.note_facts
            self._tracing.unjoinable = subject.carrier.size_caches.pending
        with tracing.activated(self._tracing), _default_dtype_kept():
            pairs = zip(subject.ports.tensors, call.tensors, strict=True)
            with at(NOWHERE):
                stand_ins = [Traced.holding(port.real, x.device, layout_of(x)) for port, x in pairs]
            try:
                end = contextvars.copy_context().run(self._returned, subject, *call.with_tensors(stand_ins))
            except (Exception, Unsupported) as error:
                if subject.carrier and not self._entries.abandoned:
                    subject.carrier.end_run()
                    subject.carrier.note_error(error)
                end = _raised(self._entries.refusal or error)
            if self._watcher.was_displaced:
                raise Refused(
                    "Python's profiling hook was replaced while the model ran, and the export needs it.",
                    "Do not start a profiler inside the model.",
                ) from end.error
            self._check()
        if known := self._trail.known:
            if not isinstance(known.target, End):
                forks = (
                    point
                    for point in (*points.following(known.target)[::-1], self._trail.point)
                    if isinstance(point, Fork)
                )
                raise Unrepeatable(next((fork.line for fork in forks), None))
            return known.target
        self._trail.go_to(end)
        return end

    def _assumed(self, subject: Subject, node: Node) -> int | None:
        answer = subject.assumed(node)
        return self._tracing.clock.value_of(node) if answer is None else answer

    def overwritten_storages(self) -> list[int]:
        return self._tracer.real.overwritten_storages()

    def _returned(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        real, carrier = self._tracer.real, subject.carrier
        self._arguments.begin(args, kwargs)
        if carrier:
            carrier.install(real)
        with self._tracer.in_force(), self._watcher.watching():
            returned = frames.call_model(subject.model, args, kwargs)
        self._entries.check()
        with oracle.building():
            outline, leaves = Outline.of(returned)
            if any(type(leaf) is DataList and lists.may_hold_tensors(leaf) for leaf in leaves):
                raise Unsupported("The model returns a list of tensors whose length depends on the data.")
            for leaf in filter(unread.is_unread, leaves):
                unread.read(leaf)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            with at(NOWHERE):  # the model has returned, so the current line is the export's caller's
                self._arguments.look(self._tracer.overwritten_choices)
                written = self._arguments.outputs(real)
                state = carrier.next_state(self._watcher.heap, real) if carrier else []
                return End(Outcome([*map(real.node, tensors), *written, *state], {}), outline)

    def _check(self) -> None:
        """Before anything of this run is kept."""
        if self._entries.abandoned:
            raise self._entries.abandoned
        redirect.apply_pending()
        if self._watcher.heap.is_stale:
            raise redirect.Restart
        self._draws.check()
        self._tracing.clock.check()
        self._resumer.check()

    def _check_at_point(self) -> None:
        self._entries.check()
        self._check()
        with unwatched():
            self._arguments.look(self._tracer.overwritten_choices)

    def _on_enter(self) -> int:
        self._draws.check()
        return self._effects

    @property
    def _effects(self) -> int:
        return self._tracer.writes + self._watcher.calls

    def _choose(self, condition: Node) -> bool:
        self._check_at_point()
        trail, line, entry = self._trail, current_line(), self._entries.current
        comparisons.request_tests_apart(entry.frame.f_back if entry else None)
        place = tuple([(id(frame.f_code), frame.f_lineno) for frame in frames.model_frames()])
        around = self._guide.loops.note_question()
        blamed = around[0].line if around else line
        budget.require_room_for_nodes(blamed)
        budget.require_room_for_constants(blamed, self._watcher.heap.tensor_bytes)
        stamps = (*trail.stamps(), *(loop.turn for loop in around))
        obstacle = ""
        if entry and not entry.has_met:
            entry.has_met = True
            try:
                self._meet(Spot("fork", entry, None, stamps, (place, trail.questions[place], stamps)))
            except Unknown as unknown:
                obstacle = str(unknown)
        if entry:
            entry.questions += 1
        trail.count_question(place)
        fork = trail.known.target if trail.known else Fork(condition, line, place, obstacle)
        if not isinstance(fork, Fork) or fork.condition is not condition:
            raise Unrepeatable(line)
        trail.go_to(fork)
        trail.take_side(fork)
        return trail.side

    def _meet(self, spot: Spot) -> None:
        """Passes the meeting before a fork. Where paths have joined there, the call starts again on their values."""
        if spot.entry.effects != self._effects:
            raise Unknown("the branch is inside a call that has changed something already")
        self._meetings.follow_plan(spot)
        if self._meetings.join(spot):
            raise entries.Retry

    def _on_answer(self, entry: entries.Entry, answer: bool) -> None:
        """Each side that leaves a loop leads straight to a meeting, also the one that this run does not take."""
        caller, fork, side = entry.frame.f_back, self._trail.point, self._trail.side
        assert caller is not None and isinstance(fork, Fork)
        place, is_new = flow_of(caller.f_code).place_at(caller.f_lasti), not fork.sides
        taken, other = (side_of_test(caller.f_code, place, truth) for truth in (answer, not answer))
        if not (taken and other) or entry.effects != self._effects:
            return
        if taken.is_exit != other.is_exit:
            self._guide.loops.note_way_out(fork.place, side == taken.is_exit)
        with oracle.building():
            if self._guide.may_join and (not side) not in fork.sides:
                with contextlib.suppress(Unknown):
                    spot = self._spot_after(fork, entry, other)
                    arrival = self._meetings.add_exit(fork, not side, spot) if other.is_exit else None
                    if is_new:
                        self._resumer.put_off(fork, spot, arrival)
            if taken.is_exit:
                with contextlib.suppress(Unknown):
                    self._meetings.join(self._spot_after(fork, entry, taken))

    def _spot_after(self, fork: Fork, entry: entries.Entry, onward: Onward) -> Spot:
        caller = entry.frame.f_back
        assert caller is not None
        stamps = (*self._trail.last_stamps, *self._guide.loops.turns_after_leaving(caller, onward.whiles))
        return Spot("exit", entry, onward, stamps, (fork.place[1:], id(caller.f_code), onward.place, stamps))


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
        return End.at_capacity(error)
    if isinstance(error, Exception) and blame.is_from_stand_in(error):
        error = blame.as_refusal(error)
    if isinstance(error, Unsupported):
        error.line = error.line or frames.line_of(error)
        reason = Reason("branch", error.line, f"this path is not in the graph. {error.problem}")
    else:
        reason = Reason("check", frames.line_of(error), f"the model raises {first_line(error)}")
    return End(failure(reason), error=error)
