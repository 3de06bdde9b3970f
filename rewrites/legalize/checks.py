"""Adds a check to a program that is static already."""

from __future__ import annotations

import dataclasses

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner


def with_check(program: Program, planner: Planner, limit: PlannedLimit, failed: Node) -> Program:
    """`limit` has a new site, which comes last in `needed`. Where the scalar `failed` is true, `exact` is false."""
    status = program.status
    assert status is not None and limit.site not in planner.limits
    planner.limits[limit.site] = limit
    demand = ops.reshape(ops.cast(ops.cast(failed, torch.int32), status.needed.dtype), [1])
    exact, needed = ops.both(status.exact, ops.invert(failed)), ops.concat([status.needed, demand], 0)
    return dataclasses.replace(program, status=dataclasses.replace(status, exact=exact, needed=needed))
