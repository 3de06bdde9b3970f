"""Packed sequences, and the fused forms of torch's transformer layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph.exporters.lowering.composing import is_fixed, most, places, require_all, require_finite
from stillgraph.exporters.lowering.registry import composes


def _filled_up(x: Tensor, length: int) -> Tensor:
    """The last entry of the first axis, repeated up to a fixed length."""
    return x if is_fixed(x.shape[0]) else x[places(length, x).clamp(max=x.shape[0] - 1)]


def _is_real(batch_sizes: Tensor, batch: Any, like: Tensor) -> Tensor:
    """[all steps, batch]"""
    steps = places(most(batch_sizes.shape[0]), like)
    counts = torch.where(steps < batch_sizes.shape[0], _filled_up(batch_sizes, steps.shape[0]).to(like.device), 0)
    return places(batch, like) < counts[:, None]


def _unpacked(data: Tensor, is_real: Tensor, fill: float) -> Tensor:
    padded = data.new_full((*is_real.shape, *data.shape[1:]), fill)
    return padded.index_put((is_real,), data)


@composes("_pack_padded_sequence")
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    require_all(lengths.shape[0] == x.shape[1], "there is not one length for each sequence")
    require_all(x.shape[1] > 0, "there are no sequences to pack")
    require_all(lengths > 0, "a sequence to pack is empty")
    require_all(lengths[1:] <= lengths[:-1], "the lengths are not sorted")
    require_all(lengths <= x.shape[0], "a length is more than the steps that there are", "range")
    is_real = places(x.shape[0], lengths)[:, None] < lengths
    later = is_real[1:].sum(1)
    # The first count is the batch, which then stays a fixed size for the layers that read it.
    return x[is_real.to(x.device)], torch.cat([lengths.new_full([1], x.shape[1]), later[later > 0]])


@composes("_pad_packed_sequence")
def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    is_real = _is_real(batch_sizes, batch_sizes[0].item(), data)
    padded, steps = _unpacked(data, is_real, padding_value), batch_sizes.shape[0]
    if total_length > 0:
        require_all(total_length >= steps, "total_length is less than the longest sequence")
        more = [0, 0] * (padded.dim() - 1) + [0, total_length - padded.shape[0]]
        padded = F.pad(padded, more, value=padding_value)
    else:
        padded = padded[:steps]
    return padded.transpose(0, 1) if batch_first else padded, is_real.sum(0).cpu()


def is_left_aligned(is_real: Tensor) -> Tensor:
    return (is_real[:, :-1] | ~is_real[:, 1:]).all()


@composes("_nested_tensor_from_mask_left_aligned")
def ask_if_left_aligned(t: Tensor, mask: Tensor) -> bool:
    return bool(is_left_aligned(mask))


@composes("_native_multi_head_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As in eager, any entry of a mask that is not zero hides its place, whatever its size."""
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (num_head, embed_dim // num_head)).transpose(1, 2) for part in parts)
    scores = (q * (embed_dim // num_head) ** -0.5) @ k.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    require_all(query.numel() > 0, "attention of no entries gives no weights", "range")
    return result, weights.mean(1) if average_attn_weights else weights


@composes("_transformer_encoder_layer_fwd")
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attended(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return attention(x, x, x, embed_dim, num_heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def mixed(x: Tensor) -> Tensor:
        wide = F.linear(x, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(wide) if use_gelu else wide.relu(), ffn_weight_2, ffn_bias_2)

    for block, weight, bias in ((attended, norm_weight_1, norm_bias_1), (mixed, norm_weight_2, norm_bias_2)):
        normed = functools.partial(F.layer_norm, normalized_shape=[embed_dim], weight=weight, bias=bias, eps=eps)
        src = src + block(normed(src)) if norm_first else normed(src + block(src))
    return src


@composes("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """torch's decomposition gives the weights in the place of the second result."""
    keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(places(key.shape[2], key) > places(query.shape[2], key)[:, None], -torch.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    total = scores.float().logsumexp(-1)
    require_finite(total, "a query attends to nothing, or to NaN")
    return scores.softmax(-1) @ value.repeat_interleave(query.shape[1] // key.shape[1], 1), total
