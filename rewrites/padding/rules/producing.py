"""Operators that make a data-dependent size, or choose entries by value.

Before: `nonzero(mask)`. After: the first positions that fit the capacity, and their count.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.analysis.thresholds import ranks_above_threshold
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.sort_keys import first_places, narrow_key, narrow_limit, sort_key, worst_key
from stillgraph.rewrites.padding.padder import Padder, fit, rule
from stillgraph.rewrites.padding.rules.positional import gather_safely

_SORTED_COMPACTION = 3840  # for more positions than this, a running count is faster than top-k


@rule(prims.COUNT)
def _count(p: Padder, node: Node) -> Node:
    return sizes.node(ops.count(p.filled(node.inputs[0], False)))


@rule(prims.SIZE)
def _size(p: Padder, node: Node) -> Node:
    return sizes.node(sizes.maximum(p[node.inputs[0]], 0))


def _running_places(mask: Node) -> Node:
    return ops.sub(ops.cumsum(ops.cast(mask, torch.int64), 0), 1)


@rule(prims.NONZERO)
def _nonzero(p: Padder, node: Node) -> Node:
    mask = p.filled(node.inputs[0], False)
    length = mask.dims[0]
    slots = min(p.capacity(node.shape[0]), length)
    if slots < _SORTED_COMPACTION and length < EXACT_IN_FLOAT:
        return first_places(mask, slots, p.target)
    places = ops.clamp_index(ops.where(mask, _running_places(mask), slots), slots)
    return ops.scatter(ops.full([slots + 1], 0, torch.int64), places, ops.iota(length), 0)


@rule(prims.FILTERED_INDEX)
def _filtered_index(p: Padder, node: Node) -> Node:
    return ops.maximum(gather_safely(_running_places(p[node.inputs[0]]), p[node.inputs[1]], 0), 0)


@rule(prims.TOPK)
def _topk(p: Padder, node: Node) -> Node:
    (x, *masks), axis = node.inputs, node.attrs["axis"]
    (key, worst), chosen = _key_and_worst(p, node), p.real(x, [axis])
    for mask in masks:
        among = fit(p[mask], key.dims)
        chosen = among if chosen is None else ops.both(chosen, among)
    if chosen is not None:
        key = ops.where(chosen, key, worst)
    k = min(p.capacity(node.shape[axis]), key.dims[axis])
    return ops.topk(key, k, axis, plain=node.attrs["plain"], stable=ops.is_stable(node))


def _key_and_worst(p: Padder, node: Node) -> tuple[Node, float]:
    x, largest = p[node.inputs[0]], node.attrs["largest"]
    if p.target.computes_in_float16:  # the pass `check_ranked_values` has added the check of the range
        return narrow_key(x, largest), -narrow_limit(x)
    key = x if largest and (node.attrs["plain"] or ranks_above_threshold(node)) else sort_key(x, largest)
    return key, worst_key(key.dtype)
