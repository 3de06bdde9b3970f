"""onnxruntime's attention operators and its rotary embedding, as its CPU kernels compute them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph._onnx.domains import ONNXRUNTIME
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ort.fused import plus
from stillgraph.exporters.lowering import linear, shapes
from stillgraph.exporters.lowering.common import Decline, expand_to, fixed
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.ordering import repeat_evenly
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size

HIDDEN = -10_000.0  # what a mask adds, unless the node says otherwise
UNROTATED = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}


def _in_heads(x: Node, heads: int) -> Node:
    if x.rank != 3:
        raise Decline
    return ops.permute(ops.reshape(x, (*x.shape[:2], heads, sizes.floor_div(x.shape[2], heads))), (0, 2, 1, 3))


def _merged(x: Node) -> Node:
    batch, heads, length, width = x.shape
    return ops.reshape(ops.permute(x, (0, 2, 1, 3)), (batch, length, sizes.mul(heads, width)))


def _after(past: Node | None, new: Node) -> Node:
    return shapes.cat([past, new], 2) if past else new


def _scores(query: Node, key: Node, scale: float) -> Node:
    return ops.mul(linear.product(query, shapes.transpose(key, -2, -1)), scale or fixed(query.shape[3:])[0] ** -0.5)


def _attended(scores: Node, value: Node, earlier: Size | None) -> Node:
    """With `earlier`, a query sees that many entries and those up to its own."""
    if earlier is not None:
        last = ops.unsqueeze(ops.add(ops.iota(scores.shape[2]), sizes.node(earlier)), 1)
        scores = ops.where(ops.le(ops.iota(scores.shape[3]), last), scores, torch.finfo(scores.dtype).min)
    return _merged(linear.product(ops.softmax(scores, 3), value))


def _hiding(mask: Node | None, scores: Node, hidden: float) -> Node | None:
    """A vector has the end of each sequence, and then perhaps its start."""
    if mask is None:
        return None
    if mask.rank == 1:
        batch, places = scores.shape[0], ops.iota(scores.shape[3])
        ends = ops.unsqueeze(ops.cast(mask, torch.int64), 1)
        is_seen = ops.lt(places, ops.narrow(ends, 0, 0, batch))
        if mask.shape[0] == sizes.mul(batch, 2):
            is_seen = ops.both(is_seen, ops.le(ops.narrow(ends, 0, batch, batch), places))
        elif mask.shape[0] != batch:
            raise Decline
    elif mask.rank in (2, 3):
        is_seen = ops.lt(0, mask)
    else:
        raise Decline
    is_seen = ops.unsqueeze(is_seen if is_seen.rank == 3 else ops.unsqueeze(is_seen, 1), 1)
    return ops.where(is_seen, ops.full((), 0, scores.dtype), hidden)


def self_attention(
    projected: Node,
    mask: Node | None,
    past: Node | None,
    added: Node | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = HIDDEN,
) -> list[Node | None]:
    widths: Sequence[Size] = qkv_hidden_sizes or [sizes.floor_div(projected.shape[2], 3)] * 3
    query, key, value = (_in_heads(x, num_heads) for x in shapes.split_with_sizes(projected, widths, 2))
    key, value = (_after(past and ops.pick(past, 0, at), x) for at, x in enumerate((key, value)))
    scores = _scores(query, key, scale)
    scores = plus(scores, added, _hiding(mask, scores, mask_filter_value))
    earlier = (past.shape[3] if past else 0) if unidirectional else None
    return [_attended(scores, value, earlier), ops.stack([key, value], 0) if key.shape == value.shape else None]


@writes_out(ONNXRUNTIME, "Attention", **UNROTATED)
def attention(
    step: Operation,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    added: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = HIDDEN,
) -> list[Node | None]:
    return self_attention(
        plus(linear.product(x, weights), bias),
        mask,
        past,
        added,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


@writes_out(ONNXRUNTIME, "MultiHeadAttention")
def multi_head_attention(
    step: Operation,
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    added: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = HIDDEN,
) -> list[Node]:
    """Keys and values that come in heads already get no bias."""
    width = query.shape[2]
    parts = bias and shapes.split_with_sizes(bias, [width, width, sizes.sub(bias.shape[0], sizes.mul(width, 2))], 0)
    query, key, value = (
        x if x.rank == 4 and at else _in_heads(plus(x, parts[at] if parts else None), num_heads)
        for at, x in enumerate((query, key, value))
    )
    key, value = _after(past_key, key), _after(past_value, value)
    scores = _scores(query, key, scale)
    scores = plus(scores, added, _hiding(mask, scores, mask_filter_value))
    earlier = (past_key.shape[2] if past_key else 0) if unidirectional else None
    if unidirectional:
        is_aligned = sizes.equal(sizes.add(earlier or 0, query.shape[2]), key.shape[2])
        require(is_aligned, "this causal attention has other keys than queries", "range")
    return [_attended(scores, value, earlier), key, value]


def _rotated(step: Operation, x: Node, positions: Node, cosines: Node, sines: Node, interleaved: int) -> Node:
    """`x` is in heads, and `positions` is [batch, length]."""
    (half,) = fixed(cosines.shape[1:])
    cos, sin = (ops.unsqueeze(step.standard("Gather", table, positions), 1) for table in (cosines, sines))
    require(ops.invert(ops.any_of(ops.lt(positions, 0))), "a position is negative")
    starts, stride = ((0, 1), 2) if interleaved else ((0, half), 1)
    first, second = (ops.narrow(x, 3, start, half, stride) for start in starts)
    turned = [ops.sub(ops.mul(first, cos), ops.mul(second, sin)), ops.add(ops.mul(second, cos), ops.mul(first, sin))]
    whole = ops.reshape(ops.stack(turned, 4), (*x.shape[:3], 2 * half)) if interleaved else ops.concat(turned, 3)
    return shapes.cat([whole, ops.narrow(x, 3, 2 * half, sizes.sub(x.shape[3], 2 * half))], 3)


@writes_out(ONNXRUNTIME, "RotaryEmbedding", scale=1.0, is_packed_batching=0)
def rotary_embedding(
    step: Operation,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    """One position alone is that of the first entry."""
    if rotary_embedding_dim:
        cosines, sines = (ops.narrow(table, 1, 0, rotary_embedding_dim // 2) for table in (cosines, sines))
    heads = x if x.rank == 4 else _in_heads(x, num_heads or fixed(x.shape[2:])[0] // (2 * cosines.dims[1]))
    if positions.rank < 2:
        positions = ops.unsqueeze(ops.add(ops.reshape(positions, ()), ops.iota(heads.shape[2])), 0)
    else:
        positions = expand_to(positions, (heads.shape[0], heads.shape[2]))
    rotated = _rotated(step, heads, positions, cosines, sines, interleaved)
    return rotated if x.rank == 4 else _merged(rotated)


_UNQUANTISED = {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}


@writes_out(ONNXRUNTIME, "GroupQueryAttention", causal=1, qk_output=0, sliding_window_cache=0, **_UNQUANTISED)
def grouped_attention(
    step: Operation,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_places: Node,
    total: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    positions: Node | None = None,
    added: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 0.0,  # for inputs that are not followed
) -> list[Node]:
    if smooth_softmax == 1:
        raise not_followed(step, "smooth_softmax = 1")
    if key and value:
        query, key, value = _in_heads(query, num_heads), _in_heads(key, kv_num_heads), _in_heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = shapes.split_with_sizes(_in_heads(query, sum(counts)), counts, 1)
    earlier = past_key.shape[2] if past_key else 0
    length = sizes.node(sizes.add(earlier, query.shape[2]))
    told = ops.cast(ops.concat([ops.add(ops.flatten(last_places), 1), ops.flatten(total)], 0), torch.int64)
    is_padded = ops.any_of(ops.invert(ops.eq(told, length)))
    require(ops.invert(is_padded), "the sequences of this attention are padded, or its cache has spare room", "range")
    if local_window_size >= 0:  # releases of onnxruntime differ on its last entry
        require(sizes.less_equal(length, local_window_size), "the sequence is longer than the window", "range")
    if do_rotary and cosines and sines:
        if positions:
            raise not_followed(step, "positions of its own")
        places = ops.unsqueeze(ops.add(ops.iota(query.shape[2]), sizes.node(earlier)), 0)
        query, key = (_rotated(step, x, places, cosines, sines, rotary_interleaved) for x in (query, key))
    key, value = _after(past_key, key), _after(past_value, value)
    keys, values = (repeat_evenly(x, num_heads // kv_num_heads, 1) for x in (key, value))
    scores = _scores(query, keys, scale)
    scores = ops.mul(ops.pointwise(prims.TANH, ops.div(scores, softcap)), softcap) if softcap else scores
    return [_attended(plus(scores, added), values, earlier), key, value]
