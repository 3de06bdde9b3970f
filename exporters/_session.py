"""The captures of one export, with the hooks in force."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from stillgraph._errors import RefusalError
from stillgraph._verification.eager import eager_case
from stillgraph.exporters import _hooks
from stillgraph.exporters._capture import oracle
from stillgraph.exporters._capture.capture import Entered, capture
from stillgraph.exporters._capture.frames import site_of
from stillgraph.exporters._capture.paths import Captured, Sample
from stillgraph.exporters._job import Input, Job
from stillgraph.rewrites._evaluate import Evaluator
from stillgraph.rewrites._graph import Node, current, make
from stillgraph.rewrites._sites import NOWHERE, Unsupported

_REMEMBERED_SAMPLES = 8  # the values of later ones are computed anew for each question


class CaptureSession:
    def __init__(self, job: Job) -> None:
        self.job, self.example = job, job.inputs[0].load()
        tensors = self.example.tensors
        self.inputs: list[Node] = [make("input", [], x.shape, x.dtype, place=i) for i, x in enumerate(tensors)]
        self.samples = [self._sample(given, place) for place, given in enumerate(job.inputs)]

    def evaluator(self, given: Input) -> Evaluator:
        return Evaluator(self.inputs, given.load().tensors)

    def _sample(self, given: Input, place: int) -> Sample:
        evaluator = functools.partial(self.evaluator, given)
        return Sample(
            functools.cache(evaluator) if place < _REMEMBERED_SAMPLES else evaluator,
            lambda: place == 0 or not eager_case(self.job.model, given.name, given.load()).raised,
        )

    def capture(
        self, model: Callable[..., Any], samples: Sequence[Sample], max_paths: int, entered: Entered = ()
    ) -> tuple[Captured, Counter[str]]:
        """Also returns the hooks that fired."""
        space, hooks = current(), _hooks.registered()
        replacements = {f"the hook {entry.name}": entry.replacement for entry in hooks}
        with _hooks.applied(hooks, lambda: oracle.is_capturing() and current() is space) as fired:
            return capture(model, self.example, self.inputs, samples, max_paths, entered, replacements), fired


def as_refusal(error: Unsupported) -> RefusalError:
    site = error.site or site_of(error)
    place = "" if site == NOWHERE else f"\n{site.show()}"
    return RefusalError(f"{error.problem}{place}\n{error.way_out}")
