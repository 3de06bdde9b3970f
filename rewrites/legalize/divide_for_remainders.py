"""Takes the remainder of integers by division, for runtimes whose `Mod` goes through float16.

Before: `a % b`. After: `a - a / b * b`, plus `b` where that has the other sign.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import bounds, ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def divide_for_remainders(program: Program, context: Context) -> Program:
    return program.transformed(_by_division)


def _by_division(node: Node) -> Node:
    if node.op is not prims.MOD or node.is_float:
        return node
    a, b = node.inputs
    rest = ops.sub(a, ops.mul(ops.div(a, b), b))
    if a.bounds[0] < 0 or b.bounds[0] < 0:
        has_other_sign = ops.where(ops.lt(b, 0), ops.lt(0, rest), ops.lt(rest, 0))
        rest = ops.where(has_other_sign, ops.add(rest, b), rest)
    if not bounds.fits_int32(node):
        return rest
    # This changes no value. It gives back the bounds, which say that an index fits int32.
    return ops.minimum(ops.maximum(rest, node.bounds[0]), node.bounds[1])
