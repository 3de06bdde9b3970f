"""Captures the first call and the later ones, and makes the tensors that they hand on the state of their graphs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph._base.errors import RefusalError
from stillgraph._base.generation import CONTEXT, SOURCE, TOKENS
from stillgraph._base.lines import NOWHERE
from stillgraph._base.refusals import LimitKind, Reason
from stillgraph._heap.differences import listed
from stillgraph._sources.generation.holdings import HeldTensor
from stillgraph._sources.generation.prompts import input_name
from stillgraph._sources.generation.steps import Steps
from stillgraph._sources.samples import Input
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call, unique_names
from stillgraph._sources.variation import Variation
from stillgraph._verification.references.eager import eager_case
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.jobs.session import CaptureSession, Fitted, has_padding_read, refuse_unfollowed
from stillgraph.exporters.lowering.captured import Captured
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning import boundary, later_calls
from stillgraph.rewrites.planning.ports import Axis, Carried, Port, Ports

_OWN_INPUTS, _OWN_OUTPUTS = 3, 2  # of `Steps.later`, before the holdings
_DRIFT = Reason(LimitKind.RANGE, NOWHERE, "the cache has other sizes than in the calls of generate that were recorded")


class _StepSource(Source):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function)
        self._input = name

    def input_names(self, call: Call) -> list[str]:
        return [self._input]


@dataclass
class StepCapture:
    session: CaptureSession
    captured: Captured
    fired: list[str]

    @property
    def logits(self) -> Node:
        return self.captured.program.outputs[0]

    @property
    def held(self) -> list[Node]:
        return self.captured.program.outputs[_OWN_OUTPUTS:]


class Captures:
    def __init__(self, job: Job, steps: Steps, prompt: torch.Tensor) -> None:
        self._job, self._steps, self._held = job, steps, steps.holdings.tensors
        self._has_source = steps.has_encoder and not prompt.is_floating_point()
        self._prompt = (
            prompt if steps.has_encoder else prompt[:, : min(job.capacity[TOKENS], job.capacity[CONTEXT] - 1)]
        )

    def first(self) -> StepCapture:
        name = SOURCE if self._has_source else TOKENS if self._job.capacity[TOKENS] > 1 else None
        source = _StepSource(self._steps.first, input_name(self._steps.model))
        return self._capture(source, [self._prompt], {0: {1: name}} if name else {}, {})

    def later(self, width: int) -> StepCapture:
        """A single token always has the graph of width 1, so a wider one needs no branch for it."""
        tokens = self._prompt.new_zeros((1, min(width, 2)), dtype=torch.int64)
        lengths, held = self._steps.after_first(self._prompt if self._steps.has_encoder else self._prompt[:, :1])
        tensors = [tokens, *(torch.zeros(length) for length in lengths), *map(_with_all_slots, self._held, held)]
        axes = {0: {1: TOKENS} if width > 1 else {}, 1: {0: CONTEXT}, 2: {0: SOURCE} if self._has_source else {}}
        for place, each in enumerate(self._held, _OWN_INPUTS):
            axes[place] = {at: x.follows for at, x in enumerate(each.shape) if x.follows and x.most is None}
        return self._capture(_StepSource(self._steps.later, "input_ids"), tensors, axes, {TOKENS: width})

    def _capture(
        self,
        source: Source,
        tensors: Sequence[torch.Tensor],
        axes: Mapping[int, Mapping[int, str]],
        width: Mapping[str, int],
    ) -> StepCapture:
        used = {name for each in axes.values() for name in each.values()}
        capacities = {name: {**self._job.capacity, **width}[name] for name in used}
        variation = Variation(axes, capacities, least=dict.fromkeys(used, 1) | dict.fromkeys(width, 2))
        example = Input.of(self._job.inputs[0].name, Call.of(tuple(tensors)))
        job = dataclasses.replace(self._job, source=source, inputs=[example], variation=variation, tiers=[])
        session, in_eager = CaptureSession(job), eager_case(source, example.name, example.load())
        if in_eager.error:
            raise RefusalError(f"The model fails when it is called as its generate calls it: {in_eager.raised}.")
        captured, fired = session.capture(source, session.samples, job.options.max_paths, in_eager.entered)
        assert session.carrier
        program, ports = boundary.without_unread_state(captured.program, Ports((), session.carrier.state))
        if ports.state:
            raise RefusalError(
                f"The model keeps {listed(sorted({x.source for x in ports.state}))} in itself, and not in the cache "
                "that generate hands on. Export one step of it with its state instead, as serving.md shows."
            )
        refuse_unfollowed(program)
        return StepCapture(session, dataclasses.replace(captured, program=program), list(fired))

    def read_by(self, later: Sequence[StepCapture]) -> list[int]:
        """The places of the holdings that some logits rest on, in the next call or in one after it."""
        read: set[int] = set()
        while True:
            found = set[int]()
            for step in later:
                roots = dataclasses.replace(step.captured.program, outputs=[step.logits]).roots
                reached = set(order([*roots, *(step.held[place] for place in read)]))
                ports = step.session.ports.tensors[_OWN_INPUTS:]
                found |= {place for place, port in enumerate(ports) if port.node in reached}
            if found <= read:
                return sorted(read)
            read |= found

    def fitted(self, step: StepCapture, later: StepCapture, read: Collection[int]) -> Fitted:
        """`later` is any capture of a later call, or `step` itself if that is one. Its inputs describe the state."""
        program, is_first, given = step.captured.program, step is not later, step.session.ports.tensors[0]
        names, held = unique_names([x.name for x in self._held]), later.session.ports.tensors[_OWN_INPUTS:]
        state = [Carried(names[at], held[at], None, source=self._held[at].path) for at in read]
        following, length = [step.held[at] for at in read], given.real.shape[1]
        for marker in later.session.ports.tensors[1:_OWN_INPUTS]:
            if isinstance(axis := marker.shape[0], Axis):
                state.append(Carried(f"{axis.name}_length", axis.count, None, axis, "the cache"))
                following.append(ops.reshape(sizes.node(self._next_length(axis, length, is_first)), [1]))
        ports = Ports((given,), tuple(state), calls="first" if is_first else "later")
        drift = ops.any_of(ops.invert(ops.eq(program.outputs[1], 0)))
        program = Program(ports.inputs, [step.logits, *following], program.failures | {_DRIFT: drift}, program.demands)
        if not is_first:
            program, ports = later_calls.giving_changes_only(program, ports)
        job = step.session.job
        program, limits = boundary.fitted(program, ports, ports, functools.partial(has_padding_read, job))
        return Fitted(step.session, job, program, ports, [*limits, *step.captured.loops], ["logits"], step.fired)

    def _next_length(self, axis: Axis, given: Any, is_first: bool) -> Any:
        if axis.name == SOURCE:
            return given if is_first else axis.size
        if is_first:
            return self._steps.start.shape[1] if self._steps.has_encoder else given
        return sizes.add(axis.size, given)


def _with_all_slots(held: HeldTensor, tensor: torch.Tensor) -> torch.Tensor:
    """Of a window. Its entries come first."""
    shape = [extent.most or size for extent, size in zip(held.shape, tensor.shape, strict=True)]
    return Port(0, tensor.dtype, tuple(shape)).padded(tensor)
