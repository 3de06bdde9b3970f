"""One run of the model along one path."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.errors import first_line
from stillgraph._base.lines import NOWHERE
from stillgraph._base.refusals import LimitKind, Reason, Refused, Unsupported
from stillgraph._heap.parts import is_stand_in
from stillgraph._heap.watch import Watcher, unwatched
from stillgraph._python import origins
from stillgraph._python.callers import HiddenState
from stillgraph._python.editing import is_at_fused_test, with_tests_apart
from stillgraph._python.exits import Continuation, leads_to_raise, side_taken
from stillgraph._python.origins import current_line
from stillgraph._sources.trees import Call, Outline, as_tensor, has_entries
from stillgraph.exporters.from_numpy.follower import Follower
from stillgraph.exporters.from_torch.control import caches, entries, redirect
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.control.turns import OutOfTurns
from stillgraph.exporters.from_torch.dispatch import blame, cached_calls
from stillgraph.exporters.from_torch.dispatch.assumptions import TwoItems
from stillgraph.exporters.from_torch.dispatch.clock import Clock
from stillgraph.exporters.from_torch.dispatch.complex_calls import ComplexMemory
from stillgraph.exporters.from_torch.dispatch.draws import Draws
from stillgraph.exporters.from_torch.dispatch.gradients import Gradients
from stillgraph.exporters.from_torch.dispatch.kernels import Kernels
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore import budget, points
from stillgraph.exporters.from_torch.explore.choices import Outcome, failure
from stillgraph.exporters.from_torch.explore.cursor import Cursor, Guide, Unrepeatable
from stillgraph.exporters.from_torch.explore.joins import Joiner, Location
from stillgraph.exporters.from_torch.explore.layers import Merging, Resumer, Resuming
from stillgraph.exporters.from_torch.explore.points import End, Fork
from stillgraph.exporters.from_torch.explore.states import OuterState
from stillgraph.exporters.from_torch.stateful.arguments import Arguments
from stillgraph.exporters.from_torch.stateful.carrier import Carrier
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.layouts import layout_of
from stillgraph.exporters.from_torch.values.stand_ins import IdentityGuard
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import TensorReader
from stillgraph.exporters.lowering.oracle import Oracle
from stillgraph.rewrites.ir.graph import Node, at, current
from stillgraph.rewrites.planning.ports import Ports

_NEEDING_PLAIN_NUMBERS = (
    "__index__",
    "__len__",
    "__hash__",
    "__int__",
    "__float__",
    "__array__",
    "__repr__",
    "__format__",
)


@dataclass(frozen=True)
class Subject:
    """What is captured."""

    model: Callable[..., Any]
    call: Call
    ports: Ports
    carrier: Carrier | None = None  # None if each call starts from the state at export
    is_batched: bool = False
    two_items: TwoItems | None = None  # in the capture of a batch


@dataclass(frozen=True)
class Instruments:
    """What all runs of one capture share."""

    watcher: Watcher
    redirector: redirect.Redirector
    draws: Draws
    clock: Clock
    complex_memory: ComplexMemory
    arguments: Arguments
    resuming: Resuming
    kernels: Kernels
    numpy: Follower
    gradients: Gradients = field(default_factory=Gradients)
    needed_caches: cached_calls.NeededCaches = field(default_factory=cached_calls.NeededCaches)


class Run:
    """One call of the model on stand-ins. It answers questions as its guide says, and joins where it can."""

    def __init__(self, subject: Subject, guide: Guide, shared: Instruments, merging: Merging) -> None:
        self._subject, self._guide, self._watcher = subject, guide, shared.watcher
        self._draws, self._clock, self._arguments = shared.draws, shared.clock, shared.arguments
        self._numpy = shared.numpy
        self._tracer = tracer = Tracer(shared.watcher.heap, shared.complex_memory, shared.gradients)
        tracer.on_unseen_change = shared.watcher.note_unseen_change
        answers = Oracle(self._choose, guide.loops.note_question, self._assumed, line=current_line)
        answers.is_building = False
        if subject.carrier:
            answers.on_fact = subject.carrier.size_caches.note_facts
        self._entries = entries.Entries(self._on_enter, self._on_answer)
        self._cursor = Cursor(guide, answers, shared.watcher)
        self._joiner = Joiner(self._cursor, tracer, merging)
        self._resumer = shared.resuming.resumer_for(self._joiner, self._check_at_point)
        self._cursor.on_open_side = self._resumer.note_open_side
        self._provided: dict[type, Any] = {
            **{type(x): x for x in (answers, self._entries, tracer, tracer.real, guide.loops, shared.clock)},
            **{type(x): x for x in (shared.redirector, shared.watcher, shared.kernels, shared.needed_caches)},
            caches.Bypass: caches.Bypass(cached_calls.call),
            Resumer: self._resumer,
            NumPy: shared.numpy,
            IdentityGuard: merging.guard,
            TensorReader: TensorReader(tracer.argument, tracer.depends_on_data),
            OuterState: OuterState(
                shared.arguments.held, subject.carrier.size_caches.pending if subject.carrier else ()
            ),
        }

    def to_end(self) -> End:
        subject, call, current().built = self._subject, self._subject.call, []
        with scoped.providing(self._provided), _default_dtype_kept():
            pairs = zip(subject.ports.tensors, call.tensors, strict=True)
            with at(NOWHERE):
                stand_ins = [Traced.holding(port.real, x.device, layout_of(x)) for port, x in pairs]
            try:
                given = call.with_tensors(stand_ins, self._numpy.array_of_input)
                end = contextvars.copy_context().run(self._returned, subject, *given)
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
        if known := self._cursor.known:
            if not isinstance(known.target, End):
                forks = (
                    point
                    for point in (*points.following(known.target)[::-1], self._cursor.point)
                    if isinstance(point, Fork)
                )
                raise Unrepeatable(next((fork.line for fork in forks), None))
            return known.target
        self._cursor.go_to(end)
        return end

    def _assumed(self, node: Node) -> int | None:
        answer = self._subject.two_items.value_of(node) if self._subject.two_items else None
        return self._clock.value_of(node) if answer is None else answer

    def overwritten_storages(self) -> list[int]:
        return self._tracer.real.overwritten_storages()

    def _returned(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
        real, carrier = self._tracer.real, subject.carrier
        self._arguments.begin(args, kwargs)
        if carrier:
            carrier.install(real)
        with self._tracer.in_force(), self._watcher.watching():
            returned = origins.call_model(subject.model, args, kwargs)
        self._entries.check()
        with oracle.building():
            outline, leaves = Outline.of(returned)
            for leaf in filter(is_stand_in, leaves):
                leaf.require_returnable()
            with at(NOWHERE):  # the model has returned, so the current line is the export's caller's
                tensors = [as_tensor(leaf) for leaf in leaves if has_entries(leaf)]
                self._arguments.look(self._tracer.overwritten_choices)
                written = self._arguments.outputs(real)
                state = carrier.next_state(self._watcher.heap, real) if carrier else []
                return End(Outcome([*map(real.node, tensors), *written, *state], {}), outline)

    def _check(self) -> None:
        """Before anything of this run is kept."""
        if self._entries.abandoned:
            raise self._entries.abandoned
        redirect.apply_pending()
        self._numpy.check()
        if self._watcher.heap.is_stale:
            raise Restart(
                Topic.OBJECTS, "a counter or a list that was only added to is read", len(self._watcher.heap.entered)
            )
        self._draws.check()
        self._clock.check()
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
        cursor, line, entry = self._cursor, current_line(), self._entries.current
        if entry and is_at_fused_test(entry.caller):
            redirect.edit_running(
                entry.caller.f_code, with_tests_apart, Topic.CODE, "so that paths join at comparisons"
            )
        stack = tuple([(id(frame.f_code), frame.f_lineno) for frame in origins.model_frames()])
        around = self._guide.loops.note_question()
        blamed = around[0].line if around else line
        budget.require_room_for_nodes(blamed)
        budget.require_room_for_constants(blamed, self._watcher.heap.tensor_bytes)
        stamps = (*cursor.stamps(), *(loop.turn for loop in around))
        obstacle = ""
        if entry and not entry.has_met:
            entry.has_met = True
            try:
                self._join_before_fork(Location("fork", entry, None, stamps, (stack, cursor.questions[stack], stamps)))
            except HiddenState as unknown:
                obstacle = str(unknown)
        if entry:
            if entry.questions and entry.call[0].__name__ in _NEEDING_PLAIN_NUMBERS:
                obstacle = "Python needs a plain number there, which takes a path for each value"
            entry.questions += 1
        cursor.count_question(stack)
        fork = cursor.known.target if cursor.known else Fork(condition, line, stack, obstacle)
        if not isinstance(fork, Fork) or fork.condition is not condition:
            raise Unrepeatable(line)
        cursor.go_to(fork)
        cursor.take_side(fork)
        return cursor.side

    def _join_before_fork(self, location: Location) -> None:
        """Passes the join point before a fork. Where paths have joined there, the call starts again on their values."""
        if location.entry.effects != self._effects:
            raise HiddenState("the branch is inside a call that has changed something already")
        self._joiner.prepare(location)
        if self._joiner.join(location):
            raise entries.Retry

    def _on_answer(self, entry: entries.Entry, answer: bool) -> None:
        """Each side that leaves a loop leads straight to a join point, also the one that this run does not take."""
        fork, side = self._cursor.point, self._cursor.side
        assert isinstance(fork, Fork)
        taken, other, is_new = side_taken(entry.caller, answer), side_taken(entry.caller, not answer), not fork.sides
        if not (taken and other) or entry.effects != self._effects:
            return
        if taken.is_exit != other.is_exit:
            self._guide.loops.note_way_out(fork.stack, side == taken.is_exit)
        with oracle.building():
            if self._guide.raised.get(fork.stack, True) and leads_to_raise(entry.caller, not answer):
                fork.raising_side = not side
            elif self._guide.may_join and (not side) not in fork.sides:
                with contextlib.suppress(HiddenState):
                    location = self._location_after(fork, entry, other)
                    arrival = self._joiner.add_exit(fork, not side, location) if other.is_exit else None
                    if is_new:
                        self._resumer.put_off(fork, location, arrival)
            if taken.is_exit and fork.raising_side != side:
                with contextlib.suppress(HiddenState):
                    self._joiner.join(self._location_after(fork, entry, taken))

    def _location_after(self, fork: Fork, entry: entries.Entry, continuation: Continuation) -> Location:
        caller = entry.caller
        stamps = (*self._cursor.last_stamps, *self._guide.loops.turns_after_leaving(caller, continuation.whiles))
        return Location(
            "exit", entry, continuation, stamps, (fork.stack[1:], id(caller.f_code), continuation.index, stamps)
        )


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
        error.line = error.line or origins.line_of(error)
        reason = Reason(LimitKind.BRANCH, error.line, f"this path is not in the graph. {error.problem}")
    else:
        reason = Reason(LimitKind.CHECK, origins.line_of(error), f"the model raises {first_line(error)}")
    return End(failure(reason), error=error)
