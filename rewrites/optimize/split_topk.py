"""Takes the top-k of a long axis in two levels.

Before: `x.topk(k)`, which sorts all of `x`.
After:  `x` as a table, and the best k of the k rows with the best maxima.
"""

from __future__ import annotations

import math

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_LONG_AXIS = 64  # times k: from here on, most entries are better skipped than sorted


@graph_pass(requires=Stage.STATIC)
def split_topk(program: Program, context: Context) -> Program:
    if context.target.computes_in_float16:  # the rows' numbers are ranked as floats
        return program

    def split(node: Node) -> Node:
        if node.op is not prims.TOPK or node.rank != 1:
            return node
        key, k = node.inputs[0], node.dims[0]
        is_long = key.dims[0] >= max(_LONG_AXIS * k, 1 << 14)
        return _in_two_levels(key, k, ops.is_stable(node)) if is_long and context.target.takes_topk(k) else node

    return program.transformed(split)


def _in_two_levels(key: Node, k: int, stable: bool) -> Node:
    """The best k entries lie in the k rows with the best maxima."""
    length = key.dims[0]
    ideal = max(math.isqrt(length // k), 16)
    width = next((w for w in range(ideal, 2 * ideal) if length % w == 0), ideal)
    height = -(-length // width)
    table = ops.reshape(ops.pad(key, [0], [height * width], worst_key(key.dtype)), [height, width])
    rows = ops.topk(ops.reduce(table, "max", [1]), k, 0, stable=stable)
    rows = ops.gather(rows, ops.topk(ops.pointwise(prims.NEG, ops.cast(rows, torch.float32)), k, 0), 0)
    places = ops.topk(ops.flatten(ops.gather(table, rows, 0)), k, 0, stable=stable)
    return ops.add(ops.mul(ops.gather(rows, ops.div(places, width), 0), width), ops.mod(places, width))
