"""The captures of one export, with the hooks in force."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.lines import SourceLine
from stillgraph._base.progress import OutOfTime
from stillgraph._base.refusals import LimitKind
from stillgraph._sources.onnx_file import OnnxFile
from stillgraph._sources.samples import Input
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call
from stillgraph._verification.references.eager import eager_case
from stillgraph.exporters.from_numpy.unfollowed import refuse_unfollowed_writes
from stillgraph.exporters.from_onnx.read import read
from stillgraph.exporters.from_torch.capture import Entered, capture
from stillgraph.exporters.from_torch.dispatch.assumptions import TwoItems
from stillgraph.exporters.from_torch.dispatch.clock import refuse_readings
from stillgraph.exporters.from_torch.dispatch.draws import refuse_unknown_numbers
from stillgraph.exporters.from_torch.explore.journal import Journal
from stillgraph.exporters.from_torch.hooks import patching, registry
from stillgraph.exporters.from_torch.run import Subject
from stillgraph.exporters.from_torch.stateful.carrier import Carrier
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.captured import Captured, Sample
from stillgraph.exporters.to_onnx.assembly import FileOptions
from stillgraph.rewrites.batching.shared_decisions import Trend, with_checks
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import current
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning import boundary, later_calls
from stillgraph.rewrites.planning.limits import EVERY_SITE, PlannedLimit
from stillgraph.rewrites.planning.ports import Axis, Port, Ports, Returned, WrittenArgument

_REMEMBERED_SAMPLES = 8  # the values of later ones are computed anew for each question


class CaptureSession:
    """The inputs of one export's graph, and the captures that are made on them."""

    def __init__(self, job: Job) -> None:
        self.job, self.example = job, job.inputs[0].load()
        self.ports = Ports(tuple(self._port(place, x) for place, x in enumerate(self.example.tensors)))
        self.carrier, self.journal = self.new_carrier(), Journal()
        self.shared_decisions: Mapping[SourceLine, Trend] = {}  # of a batch
        self.samples = [self.sample(given, place) for place, given in enumerate(job.inputs)]

    def new_carrier(self) -> Carrier | None:
        may_have_state = self.job.source.is_torch and not self.job.options.is_first_call
        return Carrier(self.job.capacity, bool(self.job.options.stateful), self.ports.axes) if may_have_state else None

    def _port(self, place: int, tensor: torch.Tensor) -> Port:
        variation = self.job.variation
        axes = {
            at: Axis(name, variation.capacities[name], variation.least.get(name, 0))
            for at, name in variation.axes.get(place, {}).items()
        }
        shape = [axes.get(at, size) for at, size in enumerate(tensor.shape)]
        return Port(place, tensor.dtype, tuple(shape))

    def evaluator(self, given: Input, pads: bool = False) -> Evaluator:
        """For a first call."""
        state = self.carrier.first_call if self.carrier else None
        return Evaluator(self.ports.inputs, self.ports.values(given.load().tensors), pads, state)

    def sample(self, given: Input, place: int) -> Sample:
        evaluator = functools.partial(self.evaluator, given)
        return Sample(
            functools.cache(evaluator) if place < _REMEMBERED_SAMPLES else evaluator,
            lambda: place == 0 or not eager_case(self.job.source, given.name, given.load()).raised,
            not given.is_noise,
        )

    def capture(
        self,
        source: Source,
        samples: Sequence[Sample],
        max_paths: int,
        entered: Entered = (),
        capacity: Mapping[str, int] | None = None,
    ) -> tuple[Captured, Counter[str]]:
        """Also returns the hooks that fired."""
        subject = dataclasses.replace(self.subject(self.ports, self.carrier), model=source.model)
        return self.capture_of(subject, samples, max_paths, entered, capacity or self.job.capacity)

    def subject(self, ports: Ports, carrier: Carrier | None, two_items: TwoItems | None = None) -> Subject:
        return Subject(self.job.source.model, self.example, ports, carrier, self.job.variation.is_batched, two_items)

    def capture_of(
        self, subject: Subject, samples: Sequence[Sample], max_paths: int, entered: Entered, capacity: Mapping[str, int]
    ) -> tuple[Captured, Counter[str]]:
        if isinstance(self.job.source, OnnxFile):
            return read(self.job.source, subject.ports, samples, capacity, subject.is_batched), Counter()
        if not self.job.source.is_torch:
            raise UsageError(f"{self.job.source.name} computes outside torch, so it can only be verified against.")
        space, hooks = current(), registry.registered()
        replacements = {f"the hook {entry.name}": entry.replacement for entry in hooks}
        with patching.applied(hooks, lambda: oracle.is_capturing() and current() is space) as fired:
            try:
                self.job.progress.detail = self.journal.so_far
                return capture(subject, samples, max_paths, capacity, entered, replacements, self.journal), fired
            except OutOfTime as late:
                raise self.journal.explained(late) from None
            finally:
                if self.job.dump:
                    self.job.dump.write_runs(self.journal)

    def fitted(self, job: Job, captured: Captured, fired: list[str], for_later_calls: bool = False) -> Fitted:
        """`job` is this session's, or that of one of its tiers."""
        program, ports, capacities = captured.program, self.ports, dict(job.variation.capacities)
        if self.carrier:
            ports = Ports(ports.tensors, self.carrier.state, captured.may_lose_state)
            program, ports = boundary.without_unread_state(program, ports)
        refuse_unfollowed(program)
        if for_later_calls:
            program, ports = later_calls.giving_changes_only(*later_calls.without_first_call(program, ports))
        program = with_checks(program, self.shared_decisions)
        asked = {axis.name: job.capacity.get(axis.name) or job.capacity.get(EVERY_SITE) for axis in ports.state_axes}
        proven = self.carrier.proven if self.carrier else {}
        for axis in ports.state_axes:
            capacities[axis.name] = min(asked[axis.name] or axis.capacity, proven.get(axis.name, axis.capacity))
        own = ports.resized(capacities)
        program, limits = boundary.fitted(program, ports, own, functools.partial(has_padding_read, job))
        for limit in (x for x in limits if x.kind == LimitKind.STATE):
            is_proven = proven.get(limit.site) == limit.capacity
            limit.origin = "proven" if is_proven else "user" if asked[limit.site] else "default"
        variation = dataclasses.replace(
            job.variation,
            is_stateful=own.is_stream,
            renews_arguments=not job.options.stateful,
            written=tuple(x.path for x in captured.written),
        )
        job = dataclasses.replace(job, variation=variation)
        limits, names = [*limits, *captured.loops], captured.output_names
        return Fitted(self, job, program, own, limits, names, fired, captured.written, captured.returned)


def refuse_unfollowed(program: Program) -> None:
    """What the capture could not follow matters only if a result rests on it."""
    refuse_unknown_numbers(program)
    refuse_readings(program)
    refuse_unfollowed_writes(program)


def has_padding_read(job: Job, dtype: torch.dtype) -> bool:
    """The checks of a runtime and of a precision read all slots. A byte can fail only those of float16."""
    if dtype.itemsize == 1:
        return job.target.computes_in_float16 or job.options.precision == "float16"
    return not dtype.is_floating_point or job.options.precision != "float32"


@dataclass
class Fitted:
    """A capture, for the inputs of one file."""

    session: CaptureSession
    job: Job
    program: Program
    ports: Ports
    limits: list[PlannedLimit]  # that are settled before the passes
    output_names: list[str]
    fired: list[str]  # the hooks
    written: Sequence[WrittenArgument] = ()  # the last of the outputs
    returned: Sequence[Returned] = ()

    def __post_init__(self) -> None:
        self._states: list[Sequence[torch.Tensor]] = [()]  # before each sample

    @property
    def input_names(self) -> list[str]:
        return self.job.source.input_names(self.session.example)

    @property
    def file_options(self) -> FileOptions:
        return dataclasses.replace(
            self.job.file_options, ports=self.ports, written=self.written, returned=self.returned
        )

    @property
    def evaluators(self) -> list[Callable[[], Evaluator]]:
        """One for each sample. With state, the samples are one stream."""
        if self.ports == self.session.ports:
            return [sample.evaluator for sample in self.session.samples]
        return [functools.partial(self._in_stream, place) for place in range(len(self.job.inputs))]

    def evaluator(self, call: Call, state: Sequence[torch.Tensor] = (), pads: bool = False) -> Evaluator:
        return Evaluator(self.ports.inputs, self.ports.values(call.tensors, state), pads)

    def _in_stream(self, place: int) -> Evaluator:
        while self.ports.state and len(self._states) <= place:
            following = self._in_stream(len(self._states) - 1)(*self.program.outputs[-len(self.ports.state) :])
            known = [value for value in following if value is not None]
            self._states.append(known if len(known) == len(following) else ())
        return self.evaluator(self.job.inputs[place].load(), self._states[place] if self.ports.state else ())
