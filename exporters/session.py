"""The captures of one export, with the hooks in force."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from stillgraph._torch.samples import Input
from stillgraph._verification.eager import eager_case
from stillgraph.exporters.from_torch import oracle
from stillgraph.exporters.from_torch.capture.capture import Entered, capture
from stillgraph.exporters.from_torch.capture.paths import Captured, Sample
from stillgraph.exporters.from_torch.hooks import patching, registry
from stillgraph.exporters.job import Job
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, current, make

_QUIET_SECONDS = 5.0
_REMEMBERED_SAMPLES = 8  # the values of later ones are computed anew for each question


class CaptureSession:
    def __init__(self, job: Job) -> None:
        self.job, self.example = job, job.inputs[0].load()
        tensors = self.example.tensors
        self.inputs: list[Node] = [make(prims.INPUT, [], x.shape, x.dtype, place=i) for i, x in enumerate(tensors)]
        self.samples = [self._sample(given, place) for place, given in enumerate(job.inputs)]

    def evaluator(self, given: Input) -> Evaluator:
        return Evaluator(self.inputs, given.load().tensors)

    def _sample(self, given: Input, place: int) -> Sample:
        evaluator = functools.partial(self.evaluator, given)
        return Sample(
            functools.cache(evaluator) if place < _REMEMBERED_SAMPLES else evaluator,
            lambda: place == 0 or not eager_case(self.job.model, given.name, given.load()).raised,
            not given.is_noise,
        )

    def _progress(self) -> Callable[[], None]:
        """To be called before each run."""
        runs, told = 0, time.monotonic()

        def on_run() -> None:
            nonlocal runs, told
            if time.monotonic() - told >= _QUIET_SECONDS:
                self.job.on_stage(f"capture: {runs} runs of the model so far")
                told = time.monotonic()
            runs += 1

        return on_run

    def capture(
        self, model: Callable[..., Any], samples: Sequence[Sample], max_paths: int, entered: Entered = ()
    ) -> tuple[Captured, Counter[str]]:
        """Also returns the hooks that fired."""
        space, hooks = current(), registry.registered()
        replacements = {f"the hook {entry.name}": entry.replacement for entry in hooks}
        with patching.applied(hooks, lambda: oracle.is_capturing() and current() is space) as fired:
            return capture(
                model,
                self.example,
                self.inputs,
                samples,
                max_paths,
                self.job.capacity,
                entered,
                replacements,
                self._progress(),
            ), fired
