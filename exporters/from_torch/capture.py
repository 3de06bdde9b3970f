"""The capture as a whole: attempts at exploring the model's paths, until one ends with nothing new learnt."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.lines import SourceLine
from stillgraph._heap import differences, iterators
from stillgraph._heap.heap import Heap
from stillgraph._heap.places import putting_back
from stillgraph._heap.watch import Watcher
from stillgraph._torch.modules import in_eval_mode
from stillgraph._torch.precision import without_tf32
from stillgraph.exporters.from_numpy.follower import Follower
from stillgraph.exporters.from_torch.control import redirect
from stillgraph.exporters.from_torch.control.restarts import Restart, Restarts, Topic
from stillgraph.exporters.from_torch.control.turns import LoopLimits
from stillgraph.exporters.from_torch.dispatch import builtins
from stillgraph.exporters.from_torch.dispatch.awareness import ExportAwareness
from stillgraph.exporters.from_torch.dispatch.clock import Clock
from stillgraph.exporters.from_torch.dispatch.complex_calls import ComplexMemory
from stillgraph.exporters.from_torch.dispatch.draws import Draws
from stillgraph.exporters.from_torch.dispatch.kernels import Kernels
from stillgraph.exporters.from_torch.dispatch.subclasses import require_plain_behaviour
from stillgraph.exporters.from_torch.explore.cursor import Guide, Unrepeatable
from stillgraph.exporters.from_torch.explore.explorer import Explorer, JoinedTooMuch, Joins
from stillgraph.exporters.from_torch.explore.journal import Journal
from stillgraph.exporters.from_torch.explore.layers import Merging
from stillgraph.exporters.from_torch.explore.merging.planner import MergePlanner
from stillgraph.exporters.from_torch.explore.points import End
from stillgraph.exporters.from_torch.explore.resuming.resumer import ResumingAtStops
from stillgraph.exporters.from_torch.run import Instruments, Run, Subject
from stillgraph.exporters.from_torch.stateful.arguments import Arguments
from stillgraph.exporters.from_torch.stateful.unfinished import UnfinishedPaths
from stillgraph.exporters.lowering.captured import Captured, Sample

Entered = Sequence[tuple[CodeType, dict[str, Any]]]  # functions' code, each with its globals

# The parts of Python and NumPy that are written in Python and look at the numbers that they get.
_COMPUTING_LIBRARIES = set(
    "calendar colorsys csv dataclasses fractions heapq json numbers numpy statistics string".split()
)


def capture(
    subject: Subject,
    samples: Sequence[Sample],
    max_paths: int,
    capacities: Mapping[str, int],
    entered: Entered,
    hooks: Mapping[str, Any],
    journal: Journal,
) -> Captured:
    """`entered` is the code that an eager run entered. Rewriting it at once spares a run."""
    # Work on weights alone is done now, and stored. Inside a compiled part, torch would compile our own code too.
    with in_eval_mode(subject.model), without_tf32(), torch.compiler.set_stance("force_eager"):
        heap = Heap({**subject.call.roots(subject.model), **hooks}, is_eager=False)
        with (
            putting_back(heap),
            redirect.redirecting(builtins.REWRITES, heap) as redirector,
            contextlib.ExitStack() as undo,
        ):
            runner = _Runner(subject, heap, redirector, Kernels(undo))
            runner.prepare(entered)
            return _Attempts(runner, samples, max_paths, LoopLimits(capacities), journal).until_done()


class _Attempts:
    """The loop of attempts, with what they have learnt about merging, joins and loops."""

    def __init__(
        self, runner: _Runner, samples: Sequence[Sample], max_paths: int, loops: LoopLimits, journal: Journal
    ) -> None:
        self._runner, self._samples, self._max_paths = runner, samples, max_paths
        self._loops, self._journal, self._merging, self._joins = loops, journal, MergePlanner(), Joins.ALL
        self._plain_forks = 0  # of the example, before any plan
        self._merged: tuple[Captured, set[SourceLine]] | None = None  # a result with missing sides, to fall back on

    def until_done(self) -> Captured:
        with scoped.providing({Restarts: (restarts := Restarts())}):
            while True:
                try:
                    return self._attempt()
                except Restart as restart:
                    self._journal.note_restart(restart.topic.value, restart.reason)
                    restarts.note(restart)
                    if restart.topic is Topic.STATE and self._merged:
                        self._merged, self._joins = None, Joins.ALL

    def _attempt(self) -> Captured:
        joins = Joins.NONE if self._loops.is_measuring else self._joins
        merging, objects = self._merging if joins is Joins.ALL else Merging(), len(self._runner.heap)
        merging.begin_exploration()
        self._runner.resuming.begin_exploration(self._max_paths)
        run = functools.partial(self._runner.run, merging)
        explorer = Explorer(run, self._max_paths, joins, self._loops, merging, self._journal)
        try:
            if self._loops.is_measuring:
                self._loops.learn(explorer.most_turns(self._samples), any(x.is_real for x in self._samples))
            captured = explorer.explore(self._runner.subject.ports.inputs, self._samples)
        except JoinedTooMuch as failure:
            raise self._joining_less(f"a path fails after a join ({failure})", may_join=True) from None
        except Unrepeatable as failure:
            if len(self._runner.heap) != objects:  # states are then described in another way
                raise Restart(Topic.OBJECTS, "the model reaches more objects", objects) from None
            if joins is Joins.NONE and not self._runner.resuming.give_up():
                raise
            raise self._joining_less(f"a run went otherwise at {failure.line}", explorer.has_replaced) from None
        finally:
            self._plain_forks = self._plain_forks or explorer.example_forks
        return self._result(explorer, captured)

    def _joining_less(self, reason: str, may_join: bool) -> Restart:
        """Paths join earlier at stops, so resuming is the first thing to give up."""
        if not self._runner.resuming.give_up() and self._joins and not self._loops.is_measuring:
            # Where nothing was replaced, to do without that would change nothing.
            steps = 2 if self._joins is Joins.ALL and not self._merging.plan else 1
            self._joins = Joins(self._joins - steps) if may_join else Joins.NONE
        return Restart(Topic.JOINS, reason)

    def _result(self, explorer: Explorer, captured: Captured) -> Captured:
        result = captured, explorer.missing_sides
        if not explorer.has_run_all_sides:
            # Merged numbers are data, so to sort them takes more paths than there were before.
            if explorer.has_replaced and 2**self._plain_forks <= self._max_paths:
                self._merged, self._joins = result, Joins.BETWEEN_EQUAL_OBJECTS
                raise Restart(Topic.JOINS, "merging has used up max_paths, which a run for each path may not")
            result = self._merged or result
        return self._runner.finished(*result)


class _Runner:
    """Makes the runs of one capture, each from the state at export."""

    def __init__(self, subject: Subject, heap: Heap, redirector: redirect.Redirector, kernels: Kernels) -> None:
        self.subject, self.heap, self._redirector = subject, heap, redirector
        self._watcher, self._draws, self.resuming = Watcher(heap), Draws(heap), ResumingAtStops()
        self._clock = Clock(subject.two_items.size if subject.two_items else None)
        self._numpy = Follower()
        self._awareness, self._unfinished = ExportAwareness(self._watcher), UnfinishedPaths(heap)
        self._watcher.on_new_code, self._watcher.on_native_call = self._on_new_code, self._on_native_call
        self._watcher.on_new_library_code = self._on_new_library_code
        has_state_in_objects = bool(subject.carrier and subject.carrier.includes_arguments)
        self._arguments = Arguments(subject.model, subject.call, has_state_in_objects)
        shared = self._watcher, redirector, self._draws, self._clock, ComplexMemory(), self._arguments, self.resuming
        self._instruments = Instruments(*shared, kernels, self._numpy)

    def prepare(self, entered: Entered) -> None:
        for code, variables in entered:
            self.heap.enter(code, variables)
        for code, variables in entered:
            if id(code) in self.heap.functions and self._redirector.wants(code, variables):
                self._redirector.rewrite_functions_of(code)

    def _on_new_code(self, frame: FrameType) -> None:
        self._draws.look()
        self._awareness.on_new_code(frame)
        self._rewrite(frame)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        self._draws.on_native_call(frame, function)
        self._clock.on_native_call(frame, function)
        self._numpy.on_native_call(frame, function)

    def _on_new_library_code(self, frame: FrameType) -> None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _COMPUTING_LIBRARIES:
            self._rewrite(frame)

    def _rewrite(self, frame: FrameType) -> None:
        if self._redirector.wants(frame.f_code, frame.f_globals):
            self._watcher.on_entry[id(frame.f_code)] = self._redirector.note

    def run(self, merging: Merging, guide: Guide) -> End:
        self._restore()
        self._clock.begin_run()
        self._numpy.begin_run()
        run = Run(self.subject, guide, self._instruments, merging)
        end = run.to_end()
        if self.subject.carrier:
            written = (self.heap.storage_paths.get(key, "a tensor") for key in run.overwritten_storages())
            self._unfinished.note_run({*differences.changes(self.heap), *written}, end.error)
        self._restore()  # eager may run before the next run does
        return end

    def _restore(self) -> None:
        for record in self.heap.advanced_iterators():
            raise iterators.refusal(record.path, type(record.value))
        self.heap.restore()

    def finished(self, captured: Captured, missing_sides: set[SourceLine]) -> Captured:
        if self.subject.carrier:
            captured.program = self.subject.carrier.settled(captured.program, self.heap)
        call = self.subject.call
        inputs = dict(zip(call.names(self.subject.model), call.tensors, strict=True))
        require_plain_behaviour(inputs, self.heap.entered.values())
        captured.warnings += self._awareness.warnings
        captured.written = list(self._arguments.written.values())
        captured.may_lose_state = bool(self.subject.carrier) and self._unfinished.may_leave_state(missing_sides)
        return captured
