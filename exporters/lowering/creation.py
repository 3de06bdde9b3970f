"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from stillgraph.exporters.lowering import arithmetic
from stillgraph.exporters.lowering.common import (
    Number,
    Value,
    as_extent,
    as_fill,
    as_node,
    result_dtype,
    widened,
    with_size,
)
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.graph import Node, Size

Dtype = torch.dtype | None


@lowers("full")
def full(size: Sequence[Size], fill_value: Value, dtype: Dtype = None) -> Node:
    return ops.expand(as_fill(fill_value, dtype or result_dtype(fill_value)), map(as_extent, size))


@lowers("new_full")
def new_full(x: Node, size: Sequence[Size], fill_value: Value, dtype: Dtype = None) -> Node:
    return full(size, fill_value, dtype or x.dtype)


@lowers("full_like")
def full_like(x: Node, fill_value: Value, dtype: Dtype = None) -> Node:
    return ops.expand(as_fill(fill_value, dtype or x.dtype), x.shape)


@lowers("fill")
def fill(x: Node, value: Value) -> Node:
    return full_like(x, value)


def _register_filled(names: str, value: float) -> None:
    for name in names.split():
        lowers(name)(lambda size, dtype=None: full(size, value, dtype))
        lowers(f"new_{name}")(lambda x, size, dtype=None: new_full(x, size, value, dtype))
        lowers(f"{name}_like")(lambda x, dtype=None: full_like(x, value, dtype))


_register_filled("zeros empty", 0.0)
_register_filled("ones", 1.0)
lowers("zero")(functools.partial(fill, value=0))
lowers("empty_strided")(lambda size, stride, dtype=None: full(size, 0.0, dtype))
lowers("empty_permuted")(lambda size, physical_layout, dtype=None: full(size, 0.0, dtype))
lowers("new_empty_strided")(lambda x, size, stride, dtype=None: new_full(x, size, 0.0, dtype))


@lowers("scalar_tensor")
def scalar_tensor(s: Value, dtype: Dtype = None) -> Node:
    return as_fill(s, dtype or torch.get_default_dtype())


@lowers("arange")
def arange(end: Value, start: Value = 0, step: Value = 1, dtype: Dtype = None) -> Node:
    natural = result_dtype(start, end, step)
    first, last, stride = (
        as_node(v, torch.float64 if natural.is_floating_point else torch.int64) for v in (start, end, step)
    )
    span = arithmetic.apply("sub", last, first)
    if natural.is_floating_point:
        length = arithmetic.apply("ceil", arithmetic.apply("truediv", span, stride))
        ends = [v.node if isinstance(v, Number) else v for v in (start, end)]
        if isinstance(step, (int, float)) and not any(isinstance(v, Node) and v.is_float for v in ends):
            reach = [bound for v in ends for bound in (v.bounds if isinstance(v, Node) else [v])]
            length = sizes.node(sizes.minimum(length, min(math.ceil((max(reach) - min(reach)) / abs(step)), UNBOUNDED)))
    else:
        length = arithmetic.apply("neg", arithmetic.apply("floordiv", arithmetic.apply("neg", span), stride))
    require(arithmetic.apply("ge", arithmetic.apply("mul", span, stride), sizes.node(0)), "arange runs backward")
    steps = ops.cast(ops.iota(as_extent(length)), first.dtype)
    return ops.cast(ops.add(ops.mul(steps, stride), first), dtype or natural)


@lowers("linspace")
def linspace(start: Value, end: Value, steps: Size, dtype: Dtype = None) -> Node:
    dtype = dtype or torch.get_default_dtype()
    inner = widened(dtype) if dtype.is_floating_point else torch.float64
    first, last, count = as_node(start, inner), as_node(end, inner), as_extent(steps)
    gaps = as_node(Number(sizes.node(sizes.maximum(sizes.sub(count, 1), 1))), inner)
    step, places = ops.div(ops.sub(last, first), gaps), ops.cast(ops.iota(count), inner)
    # As torch does, the second half is counted from the end, which makes the last entry exact.
    is_early = ops.lt(ops.iota(count), sizes.node(sizes.maximum(sizes.floor_div(count, 2), 1)))
    late = ops.sub(last, ops.mul(step, ops.sub(gaps, places)))
    return ops.cast(ops.where(is_early, ops.add(first, ops.mul(step, places)), late), dtype)


@lowers("affine_grid_generator")
def affine_grid(theta: Node, size: Sequence[Size], align_corners: bool) -> Node:
    extents, terms = [as_extent(n) for n in size[2:]], []
    theta = with_size(theta, 0, size[0], "the batch sizes of affine_grid do not match")
    columns = [ops.pick(theta, 2, place) for place in range(len(extents) + 1)]
    *factors, offset = (ops.reshape(x, (x.shape[0], *[1] * len(extents), x.shape[1])) for x in columns)
    for axis, (extent, factor) in enumerate(zip(extents[::-1], factors, strict=True)):
        places, count = linspace(-1, 1, extent, theta.dtype), ops.cast(sizes.node(extent), theta.dtype)
        places = places if align_corners else ops.div(ops.mul(places, ops.sub(count, 1)), count)
        places = ops.where(sizes.less(1, extent), places, 0)
        terms.append(ops.mul(ops.reshape(places, (extent, *[1] * (axis + 1))), factor))
    return functools.reduce(ops.add, terms, offset)


@lowers("eye")
def eye(n: Size, m: Size | None = None, dtype: Dtype = None) -> Node:
    rows, columns = ops.iota(as_extent(n)), ops.iota(as_extent(n if m is None else m))
    return ops.cast(ops.eq(ops.unsqueeze(rows, 1), columns), dtype or torch.get_default_dtype())
