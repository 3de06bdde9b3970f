"""Runs passes: in a valid order, timed, and verified if asked."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stillgraph._base.errors import StillgraphError
from stillgraph._base.targets import Target
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.ir.verifier import IllFormed, verify
from stillgraph.rewrites.passes import Context, Pass

CAPTURE = "capture"


@dataclass(frozen=True)
class Step:
    """A program as one pass has left it."""

    name: str
    program: Program
    stage: Stage
    seconds: float = 0.0
    has_changed: bool = True

    def verify(self, target: Target) -> None:
        verify(self.program, self.stage, target, "the capture" if self.name == CAPTURE else f"the pass {self.name}")


def run_passes(
    captured: Program,
    passes: Sequence[Pass],
    context: Context,
    verifies: bool = False,
    observe: Callable[[Step], None] | None = None,
) -> list[Step]:
    """The capture, then a step for each pass. `observe` sees a step before it is verified."""
    steps: list[Step] = []

    def record(step: Step) -> None:
        steps.append(step)
        if observe:
            observe(step)
        if verifies:
            step.verify(context.target)

    record(Step(CAPTURE, captured, Stage.CAPTURED))
    for rewrite in passes:
        record(_after(rewrite, steps[-1], context))
    if verifies:
        verify(steps[-1].program, Stage.LEGAL, context.target, f"the last pass, {steps[-1].name}")
    return steps


def _after(rewrite: Pass, before: Step, context: Context) -> Step:
    if rewrite.requires is not before.stage:
        raise IllFormed(
            f"The pass {rewrite.name} requires a graph that is {rewrite.requires}, "
            f"and after {before.name} it is {before.stage}."
        )
    started = time.perf_counter()
    try:
        program = rewrite.rewrite(before.program, context)
    except StillgraphError:
        raise
    except Exception as error:
        error.add_note(f"This was in the pass {rewrite.name}.")
        raise
    seconds = time.perf_counter() - started
    return Step(rewrite.name, program, rewrite.ensures, seconds, program.roots != before.program.roots)
