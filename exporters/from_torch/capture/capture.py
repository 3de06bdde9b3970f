"""The capture stage as a whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._torch.precision import without_tf32
from stillgraph._torch.state import carried, iterators
from stillgraph._torch.state.heap import Heap
from stillgraph._torch.state.modules import in_eval_mode
from stillgraph._torch.state.places import putting_back
from stillgraph._torch.state.watch import Watcher
from stillgraph.exporters.from_torch.capture import builtins, redirect
from stillgraph.exporters.from_torch.capture.arguments import Arguments
from stillgraph.exporters.from_torch.capture.awareness import ExportAwareness
from stillgraph.exporters.from_torch.capture.carrying.changes import Widened
from stillgraph.exporters.from_torch.capture.carrying.unfinished import UnfinishedPaths
from stillgraph.exporters.from_torch.capture.clock import Clock
from stillgraph.exporters.from_torch.capture.complex_calls import ComplexMemory
from stillgraph.exporters.from_torch.capture.draws import Draws
from stillgraph.exporters.from_torch.capture.merging.advice import Adviser
from stillgraph.exporters.from_torch.capture.paths import Captured, Explorer, JoinedTooMuch, Joins, Sample
from stillgraph.exporters.from_torch.capture.points import End
from stillgraph.exporters.from_torch.capture.resuming.resumption import Resumption
from stillgraph.exporters.from_torch.capture.runs import Run, Subject
from stillgraph.exporters.from_torch.capture.subclasses import require_plain_behaviour
from stillgraph.exporters.from_torch.capture.trail import Guide, Unrepeatable
from stillgraph.exporters.from_torch.capture.turns import LoopLimits, NeedsCapacity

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
    on_run: Callable[[], None],
) -> Captured:
    """`entered` is the code that an eager run entered. Rewriting it at once spares a run."""
    # Work on weights alone is done now, and stored. Inside a compiled part, torch would compile our own code too.
    with in_eval_mode(subject.model), without_tf32(), torch.compiler.set_stance("force_eager"):
        heap = Heap({**subject.call.roots(subject.model), **hooks}, is_eager=False)
        with putting_back(heap), redirect.redirecting(builtins.REWRITES, heap) as redirector:
            runner = _Runner(subject, heap, redirector)
            runner.on_run = on_run
            runner.prepare(entered)
            while True:
                with contextlib.suppress(Widened):
                    return runner.explored(samples, max_paths, LoopLimits(capacities))


class _Runner:
    def __init__(self, subject: Subject, heap: Heap, redirector: redirect.Redirector) -> None:
        self._subject, self._heap, self._redirector = subject, heap, redirector
        self._watcher, self._draws = Watcher(heap), Draws(heap)
        self._awareness = ExportAwareness(self._watcher)
        self._clock = Clock()
        self._watcher.on_new_code, self._watcher.on_native_call = self._on_new_code, self._on_native_call
        self._watcher.on_new_library_code = self._on_new_library_code
        self._resumption, self._complex_memory = Resumption(), ComplexMemory()
        self._plain_forks = 0  # of the example, before any plan
        self._unfinished = UnfinishedPaths(heap)
        has_state_in_objects = bool(subject.carrier and subject.carrier.includes_arguments)
        self._arguments = Arguments(subject.model, subject.call, has_state_in_objects)
        self.on_run: Callable[[], None] = lambda: None

    def prepare(self, entered: Entered) -> None:
        for code, variables in entered:
            self._heap.enter(code, variables)
        for code, variables in entered:
            if id(code) in self._heap.functions and self._redirector.wants(code, variables):
                self._redirector.rewrite_functions_of(code)

    def _on_new_code(self, frame: FrameType) -> None:
        self._draws.look()
        self._awareness.on_new_code(frame)
        self._rewrite(frame)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        self._draws.on_native_call(frame, function)
        self._clock.on_native_call(frame, function)

    def _on_new_library_code(self, frame: FrameType) -> None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _COMPUTING_LIBRARIES:
            self._rewrite(frame)

    def _rewrite(self, frame: FrameType) -> None:
        if self._redirector.wants(frame.f_code, frame.f_globals):
            self._watcher.on_entry[id(frame.f_code)] = self._redirector.note

    def _run(self, guide: Guide) -> End:
        self.on_run()
        self._restore()
        self._clock.begin_run()
        shared = self._redirector, self._clock, self._resumption, self._complex_memory, self._arguments
        run = Run(guide, self._watcher, self._draws, *shared)
        end = run.to_end(self._subject)
        if self._subject.carrier:
            written = (self._heap.storage_paths.get(key, "a tensor") for key in run.overwritten_storages())
            self._unfinished.note_run({*carried.changes(self._heap), *written}, end.error)
        self._restore()  # eager may run before the next run does
        return end

    def _restore(self) -> None:
        for record in self._heap.advanced_iterators():
            raise iterators.refusal(record.path, type(record.value))
        self._heap.restore()

    def _most_turns(self, samples: Sequence[Sample], loops: LoopLimits) -> dict[SourceLine, int]:
        loops.is_measuring = True
        try:
            while True:
                with contextlib.suppress(redirect.Restart):
                    return Explorer(self._run, 0, Joins.NONE, loops).most_turns(samples)
        finally:
            loops.is_measuring = False

    def explored(self, samples: Sequence[Sample], max_paths: int, loops: LoopLimits) -> Captured:
        adviser = Adviser()
        explorer, captured = self._explored_from(Joins.ALL, adviser, samples, max_paths, loops)
        missing = explorer.missing_sides
        # Merged numbers are data, so to sort them takes more paths than there were before.
        if not explorer.has_run_all_sides and explorer.has_replaced and 2**self._plain_forks <= max_paths:
            explorer, unmerged = self._explored_from(Joins.BETWEEN_EQUAL_OBJECTS, adviser, samples, max_paths, loops)
            if explorer.has_run_all_sides:
                captured, missing = unmerged, explorer.missing_sides
        return self._finished(captured, missing)

    def _explored_from(
        self, joins: Joins, adviser: Adviser, samples: Sequence[Sample], max_paths: int, loops: LoopLimits
    ) -> tuple[Explorer, Captured]:
        """Joins less until that works. Paths join earlier at stops, so resuming is the first thing to give up."""
        while True:
            objects, explorer = len(self._heap), Explorer(self._run, max_paths, joins, loops, adviser)
            self._resumption.start(max_paths)
            try:
                return explorer, explorer.explore(self._subject.ports.inputs, samples)
            except redirect.Restart:
                continue
            except NeedsCapacity as needing:
                loops.learn(self._most_turns(samples, loops), any(sample.is_real for sample in samples))
                with contextlib.suppress(redirect.Restart):
                    loops.require_capacity(needing.line)
            except JoinedTooMuch:
                joins = joins if self._resumption.give_up() else _fewer(joins, adviser)
            except Unrepeatable:
                # With more objects on the heap, states are described in another way.
                if len(self._heap) != objects or self._resumption.give_up():
                    continue
                if joins is Joins.NONE:
                    raise
                joins = _fewer(joins, adviser) if explorer.has_replaced else Joins.NONE
            finally:
                self._plain_forks = self._plain_forks or explorer.example_forks

    def _finished(self, captured: Captured, missing_sides: set[SourceLine]) -> Captured:
        if self._subject.carrier:
            captured.program = self._subject.carrier.settled(captured.program, self._heap)
        call = self._subject.call
        inputs = dict(zip(call.names(self._subject.model), call.tensors, strict=True))
        require_plain_behaviour(inputs, self._heap.entered.values())
        captured.warnings += self._awareness.warnings
        captured.written = list(self._arguments.written.values())
        captured.may_lose_state = bool(self._subject.carrier) and self._unfinished.may_leave_state(missing_sides)
        return captured


def _fewer(joins: Joins, adviser: Adviser) -> Joins:
    """Where nothing was replaced, to do without that would change nothing."""
    return Joins.BETWEEN_EQUAL_CONSTANTS if joins is Joins.ALL and not adviser.plan else Joins(joins - 1)
