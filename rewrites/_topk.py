"""Top-k on static tensors: keys that any runtime can sort, and two levels for long axes.

Before: `min(mask.sum(), k)` and `where(mask, x, worst).topk(k)`, each of which reads all of a long axis.
After:  the best k of the k rows with the best maxima, and how many of those are above `worst`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, order, scalar, transform, users

_COUNTED_AXIS = 4  # times k: from here on, counting among the best is faster
_LONG_AXIS = 64  # times k: from here on, most entries are better skipped than sorted


def worst_key(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min if dtype.is_floating_point else torch.iinfo(dtype).min


def sort_key(x: Node, largest: bool) -> Node:
    """Finite keys whose descending order is torch's order of `x`. For floats, all are above `worst_key`."""
    if not x.is_float:
        x = ops.cast(x, torch.int64)
        return x if largest else ops.sub(-1, x)
    x = ops.cast(x, torch.promote_types(x.dtype, torch.float32))
    top, sign = torch.finfo(x.dtype).max, 1 if largest else -1
    # Halving frees the range above and below for infinities, NaN and padding.
    key = ops.pointwise("clip", ops.mul(x, 0.5 * sign), low=-0.625 * top, high=0.625 * top)
    return ops.where(ops.eq(x, x), key, 0.75 * top * sign)


def first_places(marks: Node, k: int) -> Node:
    """Where the first `k` ones stand on the last axis, which is shorter than `EXACT_IN_FLOAT`."""
    length = marks.dims[-1]
    # Runtimes order ties differently, so each one gets a key of its own.
    earliness = ops.cast(ops.sub(length, ops.iota(length)), torch.float32)
    return ops.topk(ops.mul(ops.cast(marks, torch.float32), earliness), k, marks.rank - 1, plain=True)


def count_among_best(roots: Sequence[Node]) -> dict[Node, Node]:
    used_by = users(roots)
    rankings = {mask: node for node in used_by if (mask := _mask_of(node))}
    new: dict[Node, Node] = {}
    for count in used_by:
        mask = count.inputs[0] if count.op == "count" else None
        if mask not in rankings or count in roots:
            continue
        best = rankings[mask]
        if all(_caps(user, best.dims[0]) for user in used_by[count]) and count not in order([best], mask.inputs):
            new = transform([best], given=new)
            key = new[best.inputs[0]]
            passed = ops.lt(worst_key(key.dtype), ops.gather(key, new[best], 0))
            new.setdefault(count, sizes.node(ops.count(passed)))
    return transform(roots, given=new)


def _mask_of(best: Node) -> Node | None:
    """The filter behind a top-k that leaves most of its axis out."""
    if best.op != "topk" or best.rank != 1 or best.inputs[0].op != "where":
        return None
    key = best.inputs[0]
    mask, _, fill = key.inputs
    is_filter = key.is_float and fill is scalar(worst_key(key.dtype), key.dtype) and mask.shape == key.shape
    return mask if is_filter and key.dims[0] >= _COUNTED_AXIS * best.dims[0] else None


def _caps(user: Node, most: int) -> bool:
    return user.op == "minimum" and user.inputs[1].is_constant and user.inputs[1].bounds[1] <= most


def split_topk(roots: Sequence[Node], max_topk: int | None) -> dict[Node, Node]:
    """`max_topk` is the largest K that the target runtime takes."""

    def split(node: Node) -> Node:
        if node.op != "topk":
            return node
        key, axis = node.inputs[0], node.attrs["axis"]
        k = node.dims[axis]
        if max_topk is not None and k > max_topk:
            return _in_passes(key, k, axis, max_topk)
        return _in_two_levels(key, k) if key.rank == 1 and key.dims[0] >= max(_LONG_AXIS * k, 1 << 14) else node

    return transform(roots, split)


def _in_two_levels(key: Node, k: int) -> Node:
    """The best k entries lie in the k rows with the best maxima."""
    length = key.dims[0]
    ideal = max(math.isqrt(length // k), 16)
    width = next((w for w in range(ideal, 2 * ideal) if length % w == 0), ideal)
    height = -(-length // width)
    table = ops.reshape(ops.pad(key, [0], [height * width], worst_key(key.dtype)), [height, width])
    rows = ops.topk(ops.reduce(table, "max", [1]), k, 0)
    rows = ops.gather(rows, ops.topk(ops.pointwise("neg", ops.cast(rows, torch.float32)), k, 0), 0)
    places = ops.topk(ops.flatten(ops.gather(table, rows, 0)), k, 0)
    return ops.add(ops.mul(ops.gather(rows, ops.div(places, width), 0), width), ops.mod(places, width))


def _in_passes(key: Node, k: int, axis: int, most: int) -> Node:
    """For runtimes that limit K: take the best, strike them out, and go on."""
    key = ops.maximum(key, worst_key(key.dtype) * 0.875 if key.is_float else worst_key(key.dtype) + 1)
    found = []
    for start in range(0, k, most):
        found.append(ops.topk(key, min(most, k - start), axis))
        key = ops.scatter(key, found[-1], ops.full(found[-1].shape, worst_key(key.dtype), key.dtype), axis)
    return ops.concat(found, axis)
