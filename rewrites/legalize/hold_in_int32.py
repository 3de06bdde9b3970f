"""Computes all of int64 as int32, for toolchains that wrap it round at some steps and not at others.

Before: `cumsum(n)`. After: `int64(cumsum(int32(n)))`, and `exact` is false from 2**30 on.
"""

from __future__ import annotations

import torch

from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import fits_int32
from stillgraph.rewrites.ir.graph import Node, at, constant, make, order, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.check_integer_width import LARGE, estimate_in_floats
from stillgraph.rewrites.legalize.checks.reporting import any_holds, reaches, with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_MESSAGE = "an integer is beyond 2**30, and this target computes in int32"
_WIDE, _NARROW = torch.iinfo(torch.int64), torch.iinfo(torch.int32)


@graph_pass(requires=Stage.STATIC)
def hold_in_int32(program: Program, context: Context) -> Program:
    new: dict[Node, Node] = {}
    outputs, large = set(program.outputs), dict[Node, None]()
    for node in order(program.roots):
        with at(node.line):
            rebuilt = remake(node, [new[x] for x in node.inputs], node.shape)
            is_wide = not all(map(fits_int32, (node, *node.inputs)))
            new[node] = _narrowed(rebuilt) if is_wide else rebuilt
            if is_wide and (estimate := _estimate(rebuilt, node in outputs)):
                large[reaches(estimate, LARGE)] = None
    program = program.mapped(new)
    if not (failures := [failed for failed in large if failed.bounds[1]]):
        return program
    limit = PlannedLimit("int32_inside", LimitKind.RANGE, failures[0].line, message=_MESSAGE)
    return with_check(program, context.planner, limit, any_holds(failures))


def _is_extreme(value: torch.Tensor) -> torch.Tensor:
    """These stand for padding, below or above all else."""
    return (value == _WIDE.min) | (value == _WIDE.max)


def _estimate(node: Node, is_output: bool) -> Node | None:
    if node.is_constant:
        return constant(node.value.masked_fill(_is_extreme(node.value) & (not is_output), 0).float())
    if node.op is prims.INPUT or (node.op is prims.CAST and node.inputs[0].dtype == torch.int64):
        return ops.cast(node.inputs[0] if node.inputs else node, torch.float32)
    if node.dtype != torch.int64:
        return None
    return estimate_in_floats(node, is_output) or (ops.cast(node, torch.float32) if is_output else None)


def _narrowed(node: Node) -> Node:
    if node.is_constant:
        return constant(node.value.clamp(_NARROW.min, _NARROW.max))
    inputs = [ops.cast(x, torch.int32) if x.dtype == torch.int64 else x for x in node.inputs]
    if node.has(Trait.ANY_WIDTH):
        dtype = torch.int32 if node.dtype == torch.int64 else node.dtype
        return ops.cast(make(node.op, inputs, node.shape, dtype, **node.attrs), node.dtype)
    if node.op in (prims.TOPK, prims.ARGMAX):
        return remake(node, inputs, node.shape)
    return node if node.dtype != torch.int64 else ops.cast(ops.cast(node, torch.int32), torch.int64)
