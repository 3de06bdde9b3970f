"""Leaves no tie of a top-k to the runtime.

Before: `x.topk(k)`, where the earlier of two equal entries must come first.
After:  a top-k that may order ties in any way, and top-ks of distinct integers that put them right.
With no target, a small model's ties at the cut are only checked, since mending those would cost it over 2%.
"""

from __future__ import annotations

import math

import torch

from stillgraph._base.targets import ANY_RUNTIME, Target
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node, make, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_MACS_PER_PLACE = 10**6  # beside so many for each of the k places, mending the cut takes under 0.5% of the time


@graph_pass(requires=Stage.STATIC)
def break_ties(program: Program, context: Context) -> Program:
    target = context.target
    affordable = sum(map(macs_of, order(program.roots))) / _MACS_PER_PLACE if target is ANY_RUNTIME else math.inf

    def is_wanted(node: Node) -> bool:
        """float16 makes ties of its own, so there those that torch leaves open are broken too."""
        if target.computes_in_float16:
            return not node.attrs["plain"]
        return ops.is_stable(node) and node.inputs[0].dims[node.attrs["axis"]] > target.keeps_ties_up_to

    def replace(node: Node) -> Node:
        return _without_ties(node, target, affordable) if node.op is prims.TOPK and is_wanted(node) else node

    return program.transformed(replace)


def _without_ties(node: Node, target: Target, affordable: float) -> Node:
    key, axis = node.inputs[0], node.attrs["axis"]
    k, length = node.dims[axis], key.dims[axis]
    if max(k * k, 3 * length) > EXACT_IN_FLOAT:  # QNN ranks integers as float32
        return node
    if not target.computes_in_float16:
        return _mended(key, k, axis, k <= affordable)
    if k == length:
        return _sorted_places(key, axis)
    best = _best_places(key, k, axis)
    return ops.gather_elements(best, _sorted_places(ops.gather_elements(key, best, axis), axis), axis)


def _mended(key: Node, k: int, axis: int, mends_cut: bool) -> Node:
    """The runtime's own ranking, with its ties put right."""
    length = key.dims[axis]
    if key.is_float:  # CUDA gives arbitrary places for the lowest float
        key = ops.maximum(key, 0.875 * worst_key(key.dtype))
    places = ops.topk(key, k, axis)
    if k < length and not mends_cut:  # for `check_tie_order`
        places = make(prims.TOPK, [key], places.shape, places.dtype, **places.attrs, stable="cut")
    falling = ops.gather_elements(key, places, axis)
    if k < length and mends_cut:  # the entries that tie at the cut give way to the first of their kind
        kth = ops.reduce(falling, "min", [axis], keep=True)
        earliness = ops.cast(ops.sub(length, ops.positions(key, axis)), torch.float32)
        tied = ops.topk(ops.mul(ops.cast(ops.eq(key, kth), torch.float32), earliness), k, axis, plain=True)
        is_above = ops.lt(kth, falling)
        turn = ops.sub(ops.positions(places, axis), ops.reduce(ops.cast(is_above, torch.int64), "sum", [axis], True))
        places = ops.where(is_above, places, ops.gather_elements(tied, ops.maximum(turn, 0), axis))
    before = ops.gather(falling, ops.maximum(ops.sub(ops.iota(k), 1), 0), axis)  # `narrow` would rank again
    return _by_value_and_place(places, ops.lt(falling, before), length, axis)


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
    return _by_value_and_place(places, ops.lt(falling, before), length, axis)


def _by_value_and_place(places: Node, is_new_value: Node, length: int, axis: int) -> Node:
    """Sorts each run of `places` whose values are equal."""
    greater_values = ops.cumsum(ops.cast(is_new_value, torch.int64), axis)
    distinct = ops.sub(ops.mul(greater_values, -length), places)
    return ops.gather_elements(places, ops.topk(distinct, places.dims[axis], axis, plain=True), axis)
