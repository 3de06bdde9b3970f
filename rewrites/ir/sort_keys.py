"""Keys that any runtime sorts as torch does."""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node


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
    key = ops.pointwise(prims.CLIP, ops.mul(x, 0.5 * sign), low=-0.625 * top, high=0.625 * top)
    return ops.where(ops.eq(x, x), key, 0.75 * top * sign)


def first_places(marks: Node, k: int) -> Node:
    """Where the first `k` ones stand on the last axis, which is shorter than `EXACT_IN_FLOAT`."""
    length = marks.dims[-1]
    # Runtimes order ties differently, so each one gets a key of its own.
    earliness = ops.cast(ops.sub(length, ops.iota(length)), torch.float32)
    return ops.topk(ops.mul(ops.cast(marks, torch.float32), earliness), k, marks.rank - 1, plain=True)
