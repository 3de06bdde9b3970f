"""Leaves no tie of a top-k to the runtime.

Before: `x.topk(k)`, where the earlier of two equal entries must come first.
After:  a top-k that may order ties in any way, and top-ks of distinct integers that put them right.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def break_ties(program: Program, context: Context) -> Program:
    def is_wanted(node: Node) -> bool:
        """float16 makes ties of its own, so there those that torch leaves open are broken too."""
        return not node.attrs["plain"] if context.target.computes_in_float16 else ops.is_stable(node)

    return program.transformed(lambda node: _without_ties(node) if node.op is prims.TOPK and is_wanted(node) else node)


def _without_ties(node: Node) -> Node:
    key, axis = node.inputs[0], node.attrs["axis"]
    k, length = node.dims[axis], key.dims[axis]
    if max(k * k, 3 * length) > EXACT_IN_FLOAT:  # QNN ranks integers as float32
        return node
    if k == length:
        return _sorted_places(key, axis)
    best = _best_places(key, k, axis)
    return ops.gather_elements(best, _sorted_places(ops.gather_elements(key, best, axis), axis), axis)


def _best_places(key: Node, k: int, axis: int) -> Node:
    """The right k places, with equal entries in the order of their places."""
    kth = ops.gather_elements(key, ops.narrow(ops.topk(key, k, axis, plain=True), axis, k - 1, 1), axis)
    standing = ops.add(ops.cast(ops.lt(kth, key), torch.int64), ops.cast(ops.le(kth, key), torch.int64))
    return ops.topk(ops.sub(ops.mul(standing, key.dims[axis]), ops.positions(key, axis)), k, axis, plain=True)


def _sorted_places(key: Node, axis: int) -> Node:
    length = key.dims[axis]
    if length == 1:
        return ops.full(key.shape, 0, torch.int64)
    places = ops.topk(key, length, axis, plain=True)
    falling = ops.gather_elements(key, places, axis)
    before = ops.concat([ops.narrow(falling, axis, 0, 1), ops.narrow(falling, axis, 0, length - 1)], axis)
    greater_values = ops.cumsum(ops.cast(ops.lt(falling, before), torch.int64), axis)
    distinct = ops.sub(ops.mul(greater_values, -length), places)
    return ops.gather_elements(places, ops.topk(distinct, length, axis, plain=True), axis)
