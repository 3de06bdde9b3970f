"""Matrix products and attention."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import pointwise, reductions
from stillgraph.exporters.lowering.common import (
    Value,
    broadcast_shape,
    expand_to,
    plain,
    require_equal,
    widened,
    with_size,
)
from stillgraph.exporters.lowering.extremes import require_finite, require_no_overflow
from stillgraph.exporters.lowering.ordering import repeat_evenly
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.exporters.lowering.shapes import transpose
from stillgraph.rewrites.analysis.magnitudes import magnitude, note_no_nan, sources_of_nan
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node


def product(a: Node, b: Node) -> Node:
    if a.dtype != b.dtype or not a.shape or not b.shape:
        raise RuntimeError("a matrix product needs tensors of one dtype, each with at least one axis")
    if b.rank == 1:
        result = product(a, ops.unsqueeze(b, 1))
        return ops.squeeze(result, result.rank - 1)
    if a.rank == 1:
        return ops.squeeze(product(ops.unsqueeze(a, 0), b), b.rank - 2)
    require_equal(a.shape[-1], b.shape[-2], "sizes do not match in a matrix product")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    sides = []
    for x in (a, b):
        own = [
            1 if size == 1 else common
            for size, common in zip(x.shape[:-2], batch[len(batch) + 2 - x.rank :], strict=True)
        ]
        sides.append(expand_to(x, (*own, *x.shape[-2:])))
    return ops.matmul(*sides)


lowers("matmul")(lambda x, other: product(x, other))
lowers("mm.default")(lambda x, mat2: product(x, mat2))
lowers("mv")(lambda x, vec: product(x, vec))
lowers("dot")(lambda x, tensor: product(x, tensor))


@lowers("bmm.default")
def bmm(x: Node, mat2: Node) -> Node:
    return product(x, with_size(mat2, 0, x.shape[0], "the batch sizes of a matrix product do not match"))


@lowers("linear")
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    result = product(x, transpose(weight))
    return result if bias is None else ops.add(result, bias)


@lowers("addmm.default")
def addmm(x: Node, mat1: Node, mat2: Node, beta: Value = 1, alpha: Value = 1) -> Node:
    if not x.is_float:  # eager casts the factors, and not the result
        beta, alpha = (int(factor) if isinstance(factor, float) else factor for factor in (beta, alpha))
    scaled = pointwise.computed(ops.mul, product(mat1, mat2), alpha)
    return scaled if beta == 0 else pointwise.add(scaled, x, beta)


@lowers("baddbmm.default")
def baddbmm(x: Node, batch1: Node, batch2: Node, beta: Value = 1, alpha: Value = 1) -> Node:
    batch2 = with_size(batch2, 0, batch1.shape[0], "the batch sizes of a matrix product do not match")
    return addmm(x, batch1, batch2, beta, alpha)


@lowers("scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = False,
) -> Node:
    if dropout_p:
        raise Unsupported("Attention with dropout draws random numbers.", "Pass dropout_p=0 in eval mode.")
    dtype = query.dtype
    query, key, value = (ops.cast(x, widened(dtype)) for x in (query, key, value))
    if enable_gqa:
        require_equal(
            sizes.mod(query.shape[-3], key.shape[-3]),
            0,
            "the heads of the keys do not divide those of the queries",
        )
        key, value = (repeat_evenly(x, sizes.floor_div(query.shape[-3], x.shape[-3]), -3) for x in (key, value))
    if scale is None:
        factor = ops.pointwise(prims.POW, ops.cast(sizes.node(query.shape[-1]), query.dtype), -0.5)
    scores = product(ops.mul(query, factor if scale is None else scale), transpose(key, -2, -1))
    is_bounded = magnitude(scores).is_moderate and magnitude(value).is_moderate
    sources = sources_of_nan([scores, value]) if is_bounded else []
    is_sound = is_bounded and len(sources) < 3 and not (attn_mask and (attn_mask.is_float or is_causal))
    for x in sources if is_sound else ():  # a test among its own steps would keep runtimes from fusing them
        require_finite(x, "a value that attention reads")
    if is_causal:  # whether eager reads what the triangle hides depends on its kernel
        for x in () if is_sound else (query, key):
            require_no_overflow(x, "a query or a key")
        is_earlier = ops.le(ops.iota(scores.shape[-1]), ops.unsqueeze(ops.iota(scores.shape[-2]), 1))
        scores = ops.add(scores, _as_bias(is_earlier, scores.dtype))
    attend = functools.partial(_attended, value, is_sound)
    return ops.cast(_masked_attention(attend, scores, attn_mask) if attn_mask else attend(scores), dtype)


def _as_bias(mask: Node, dtype: torch.dtype) -> Node:
    return ops.cast(mask, dtype) if mask.is_float else ops.where(mask, ops.full((), 0, dtype), -torch.inf)


def _attended(value: Node, is_sound: bool, scores: Node) -> Node:
    """`is_sound` tells that the scores are finite or flagged, but for a mask that leaves some of each row."""
    weights = ops.softmax(scores, scores.rank - 1)
    result = product(weights, value)
    if is_sound:
        note_no_nan(weights)
    else:
        require_finite(result, "a result of attention")  # eager's kernels give NaN for some such rows, and 0 for others
    return result


def _masked_attention(attend: Callable[[Node], Node], scores: Node, mask: Node) -> Node:
    """A query that sees nothing gets zeros. They come from a product, so that a NaN among its scores still shows."""
    is_seen = ops.invert(ops.eq(mask, -torch.inf)) if mask.is_float else mask
    sees_any = ops.any_of(is_seen, [mask.rank - 1], keep=True)
    result = attend(pointwise.add(scores, ops.where(sees_any, _as_bias(mask, scores.dtype), 0)))
    return pointwise.computed(ops.mul, result, ops.cast(sees_any, result.dtype))


@lowers("cdist _cdist_forward")
def cdist(x1: Node, x2: Node, p: float, compute_mode: int | None) -> Node:
    x2 = with_size(x2, x2.rank - 1, x1.shape[-1], "the columns of cdist do not match")
    differences = pointwise.sub(ops.unsqueeze(x1, x1.rank - 1), ops.unsqueeze(x2, x2.rank - 2))
    return reductions.norm_by("plain_sum", differences, plain(p), -1, False)


@lowers("pdist _pdist_forward")
def pdist(x: Node, p: float) -> Node:
    later = ops.lt(ops.positions(x, 0), ops.iota(x.shape[0]))
    return ops.gather(ops.flatten(cdist(x, x, p, None)), ops.nonzero(ops.flatten(later)), 0)
