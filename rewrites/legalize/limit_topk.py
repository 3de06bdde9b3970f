"""Keeps each top-k within the largest k that the target takes.

Before: `x.topk(5000)`. After: `x.topk(3839)`, those struck out, and `x.topk(1161)`.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def limit_topk(program: Program, context: Context) -> Program:
    most = context.target.max_topk

    def limited(node: Node) -> Node:
        if node.op is prims.TOPK and most and (k := node.dims[node.attrs["axis"]]) > most:
            return _in_turns(node.inputs[0], k, node.attrs["axis"], most, ops.is_stable(node))
        return node

    return program.transformed(limited)


def _in_turns(key: Node, k: int, axis: int, most: int, stable: bool) -> Node:
    key = ops.maximum(key, worst_key(key.dtype) * 0.875 if key.is_float else worst_key(key.dtype) + 1)
    found = []
    for start in range(0, k, most):
        found.append(ops.topk(key, min(most, k - start), axis, stable=stable))
        key = ops.scatter(key, found[-1], ops.full(found[-1].shape, worst_key(key.dtype), key.dtype), axis)
    return ops.concat(found, axis)
