"""Checks that integers stay within int32 on a runtime that computes int64 as int32.

After: each sum and product with no such bound is also taken in floats, which do not wrap round. `exact` is false
if one of those is large, and the runtime also fails to multiply 65,536 by 65,537.
"""

from __future__ import annotations

import functools

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph._base.refusals import LimitKind
from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import fits_int32
from stillgraph.rewrites.ir.graph import Node, at, make, order, scalar
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import bit_from_data, reaches, rounds_to_float16, with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_MESSAGE = "the runtime computes int64 as int32, and an integer may be beyond that. Use a runtime that has int64"
_SITE = f"{RUNTIME_SITE}_int64"
LARGE, _EXACT_IN_DOUBLE = 2**30, 2**52


@graph_pass(requires=Stage.STATIC)
def check_integer_width(program: Program, context: Context) -> Program:
    outputs, is_float16 = set(program.outputs), context.target.computes_in_float16
    is_large = is_inexact = scalar(False, torch.bool)
    line = NOWHERE
    for node in order(program.results):
        with at(node.line):
            if node.dtype == torch.int64 and (estimate := estimate_in_floats(node, node in outputs)):
                line = node.line if line == NOWHERE else line
                is_large = ops.either(is_large, reaches(estimate, LARGEST_FLOAT16 if is_float16 else LARGE))
                if (
                    not context.target.computes_in_int64 and node.op is prims.REDUCE
                ):  # `keep_integers_exact` has left it whole
                    is_inexact = ops.either(is_inexact, reaches(estimate, _EXACT_IN_DOUBLE))
    bit = bit_from_data(order(program.results)) if is_large.bounds[1] else None
    if bit is None:
        return program
    # QNN and RKNN lack int64 too, and may leave the square to the CPU.
    is_narrow = ops.either(_wraps_round(bit), rounds_to_float16(bit))
    failed = ops.either(is_inexact, ops.both(is_large, is_narrow))
    return with_check(program, context.planner, PlannedLimit(_SITE, LimitKind.RANGE, line, message=_MESSAGE), failed)


def estimate_in_floats(node: Node, is_output: bool) -> Node | None:
    """None for a node that only passes on what was checked before, or a stored value that stays inside."""
    if node.op in (prims.DIV, prims.MOD) and node.inputs[1].is_constant and not fits_int32(node.inputs[1]):
        return _as_float(node.inputs[1])
    if fits_int32(node):
        return None
    if node.op in (prims.ADD, prims.SUB, prims.MUL, prims.POW):
        return ops.pointwise(node.op, *map(_as_float, node.inputs))
    if node.op is prims.CUMSUM or (node.op is prims.REDUCE and node.attrs["kind"] in ("sum", "prod")):
        return make(
            node.op, [ops.pointwise(prims.ABS, _as_float(node.inputs[0]))], node.shape, torch.float32, **node.attrs
        )
    if node.op is prims.POLYNOMIAL:
        terms = (
            functools.reduce(ops.mul, [_as_float(node.inputs[x]) for x in factors], scalar(float(c), torch.float32))
            for c, factors in node.attrs["terms"]
        )
        return functools.reduce(ops.add, terms)
    if node.op is prims.CAST and node.inputs[0].is_float:
        return _as_float(node.inputs[0])
    return _as_float(node) if is_output else None


def _as_float(x: Node) -> Node:
    return ops.cast(x, torch.float32)


def _wraps_round(bit: Node) -> Node:
    # By way of a float, which has no bounds that would decide the comparison.
    root = ops.mul(ops.cast(ops.add(_as_float(bit), 256), torch.int64), 256)
    return ops.lt(ops.cast(ops.div(ops.mul(root, ops.add(root, 1)), 2**28), torch.int32), 16)
