"""Gives int64 outputs, counts and `needed` as int32, for toolchains that cannot return int64.

Before: an int64 output. After: it as int32, and a check unless its bounds prove that it fits.
"""

from __future__ import annotations

import dataclasses
import functools

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.ir import bounds, ops
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_LOW, _HIGH = bounds.of_dtype(torch.int32)


@graph_pass(requires=Stage.STATIC)
def narrow_outputs(program: Program, context: Context) -> Program:
    wide = [place for place, x in enumerate(program.outputs) if x.dtype == torch.int64]
    if unproven := [x for x in program.outputs if not bounds.fits_int32(x)]:
        limit = PlannedLimit(
            "int32", LimitKind.RANGE, NOWHERE, message="an output is beyond the int32 that this target gives"
        )
        program = with_check(program, context.planner, limit, functools.reduce(ops.either, map(_overflows, unproven)))
    status = program.status
    assert status is not None
    status = dataclasses.replace(
        status,
        counts=[ops.cast(x, torch.int32) for x in status.counts],
        needed=ops.cast(ops.minimum(status.needed, _HIGH), torch.int32),
        narrowed=tuple(wide),
    )
    outputs = [ops.cast(x, torch.int32) if place in wide else x for place, x in enumerate(program.outputs)]
    return dataclasses.replace(program, outputs=outputs, status=status)


def _overflows(x: Node) -> Node:
    return ops.any_of(ops.either(ops.lt(x, _LOW), ops.lt(_HIGH, x)))
