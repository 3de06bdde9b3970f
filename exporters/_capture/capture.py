"""The capture stage as a whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stillgraph._model_state import preserved
from stillgraph._trees import Call
from stillgraph.exporters._capture import builtins, redirect, runs
from stillgraph.exporters._capture.paths import Captured, Explorer, Sample
from stillgraph.rewrites._graph import Node


def capture(
    model: Callable[..., Any],
    call: Call,
    inputs: list[Node],
    samples: Sequence[Sample],
    max_paths: int,
) -> Captured:
    with preserved(model) as reset, redirect.redirecting(builtins.REPLACEMENTS):

        def run(policy: runs.Policy) -> list[runs.Stretch]:
            reset()
            return runs.run(model, call, inputs, policy)

        while True:
            try:
                return Explorer(run, max_paths).explore(inputs, samples)
            except redirect.Restart:
                continue
