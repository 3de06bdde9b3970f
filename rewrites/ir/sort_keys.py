"""Keys that any runtime sorts as torch does."""

from __future__ import annotations

import torch

from stillgraph._base.targets import LARGEST_FLOAT16, Target
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT, exact_in_float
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


def keyed_values(key: Node) -> Node | None:
    """The floats `x`, if `key` is `sort_key(x, True)`."""
    if key.op is not prims.WHERE or key.inputs[0].op is not prims.EQ:
        return None
    x = key.inputs[0].inputs[0]
    return x if x.is_float and sort_key(x, True) is key else None


def narrow_limit(x: Node) -> int:
    """A float16 runtime ranks what is smaller than this in magnitude. It ranks integers as float32."""
    return LARGEST_FLOAT16 if x.is_float else EXACT_IN_FLOAT


def in_narrow_range(x: Node) -> Node:
    x = ops.cast(x, torch.promote_types(x.dtype, torch.float32 if x.is_float else torch.int64))
    return ops.both(ops.lt(-narrow_limit(x), x), ops.lt(x, narrow_limit(x)))


def narrow_key(x: Node, largest: bool) -> Node:
    """As `sort_key`, for an `x` that is `in_narrow_range`. All keys are above `-narrow_limit(x)`."""
    x = ops.cast(x, torch.promote_types(x.dtype, torch.float32 if x.is_float else torch.int64))
    return x if largest else ops.sub(0, x)


def first_places(marks: Node, k: int, target: Target) -> Node:
    """Where the first `k` ones stand on the last axis, which is shorter than `EXACT_IN_FLOAT`."""
    length = marks.dims[-1]
    # Runtimes order ties differently, so each one gets a key of its own.
    dtype = torch.float32 if length <= exact_in_float(target) else torch.int32
    earliness = ops.cast(ops.sub(length, ops.iota(length)), dtype)
    return ops.topk(ops.mul(ops.cast(marks, dtype), earliness), k, marks.rank - 1, plain=True)
