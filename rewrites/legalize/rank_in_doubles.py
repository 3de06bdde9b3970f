"""Ranks and adds up int64 as float64, for toolchains whose int64 is a symbolic type without those operators.

Before: `cumsum(n)`. After: `int64(cumsum(float64(n)))`, and `exact` is false from 2**53 on.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import fits_int32
from stillgraph.rewrites.ir.graph import Node, make, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks import any_holds, reaches, with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_EXACT_IN_DOUBLE = 2.0**53
_MESSAGE = "an integer is beyond 2**53, and this target ranks and adds up as float64"


@graph_pass(requires=Stage.STATIC)
def rank_in_doubles(program: Program, context: Context) -> Program:
    failures: list[Node] = []

    def replace(node: Node) -> Node:
        if node.op not in (prims.CUMSUM, prims.TOPK) or all(map(fits_int32, (node, *node.inputs))):
            return node
        (x,) = node.inputs
        doubles = ops.cast(x, torch.float64)
        if node.op is prims.TOPK:
            is_padding = ops.eq(x, int(worst_key(x.dtype)))
            failures.append(reaches(ops.where(is_padding, 0, doubles), _EXACT_IN_DOUBLE))
            return remake(node, [doubles], node.shape)
        sums = make(node.op, [doubles], node.shape, doubles.dtype, **node.attrs)
        failures.extend(reaches(values, _EXACT_IN_DOUBLE) for values in (doubles, sums))
        return ops.cast(sums, node.dtype)

    program = program.transformed(replace)
    if not failures:
        return program
    limit = PlannedLimit("float64", "range", failures[0].line, message=_MESSAGE)
    return with_check(program, context.planner, limit, any_holds(failures))
