"""Leaves no tie of a top-k to the runtime.

Before: `x.topk(k)`, where the earlier of two equal entries must come first.
After:  a top-k that may order ties in any way, and top-ks of distinct integers that put them right.
"""

from __future__ import annotations

import torch

from stillgraph._base.targets import Target
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def break_ties(program: Program, context: Context) -> Program:
    target = context.target

    def is_wanted(node: Node) -> bool:
        """float16 makes ties of its own, so there those that torch leaves open are broken too."""
        if target.computes_in_float16:
            return not node.attrs["plain"]
        return ops.is_stable(node) and node.inputs[0].dims[node.attrs["axis"]] > target.keeps_ties_up_to

    def replace(node: Node) -> Node:
        return _without_ties(node, target) if node.op is prims.TOPK and is_wanted(node) else node

    return program.transformed(replace)


def _without_ties(node: Node, target: Target) -> Node:
    key, axis = node.inputs[0], node.attrs["axis"]
    k, length = node.dims[axis], key.dims[axis]
    if max(k * k, 3 * length) > EXACT_IN_FLOAT:  # QNN ranks integers as float32
        return node
    is_narrow = target.computes_in_float16  # else the keys need float32, which `probe_runtime` must still see
    if key.is_float and not is_narrow:  # CUDA gives arbitrary places for the lowest float
        key = ops.maximum(key, 0.875 * worst_key(key.dtype))
    if k == length:
        return _sorted_places(key, axis, is_narrow)
    best = _best_places(key, k, axis, is_narrow)
    return ops.gather_elements(best, _sorted_places(ops.gather_elements(key, best, axis), axis, is_narrow), axis)


def _best_places(key: Node, k: int, axis: int, is_narrow: bool) -> Node:
    """The right k places, with equal entries in the order of their places."""
    kth = ops.reduce(ops.gather_elements(key, ops.topk(key, k, axis, plain=is_narrow), axis), "min", [axis], keep=True)
    dtype = torch.int64 if is_narrow else torch.float32  # floats are faster
    standing = ops.add(ops.cast(ops.lt(kth, key), dtype), ops.cast(ops.le(kth, key), dtype))
    places = ops.cast(ops.positions(key, axis), dtype)
    return ops.topk(ops.sub(ops.mul(standing, key.dims[axis]), places), k, axis, plain=True)


def _sorted_places(key: Node, axis: int, is_narrow: bool) -> Node:
    length = key.dims[axis]
    if length == 1:
        return ops.full(key.shape, 0, torch.int64)
    places = ops.topk(key, length, axis, plain=is_narrow)
    falling = ops.gather_elements(key, places, axis)
    before = ops.gather(falling, ops.maximum(ops.sub(ops.iota(length), 1), 0), axis)  # `narrow` would rank again
    greater_values = ops.cumsum(ops.cast(ops.lt(falling, before), torch.int64), axis)
    distinct = ops.sub(ops.mul(greater_values, -length), places)
    return ops.gather_elements(places, ops.topk(distinct, length, axis, plain=True), axis)
