"""Recurrent layers, packed sequences, and the fused forms of torch's transformer layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import is_fixed, most, places, require_all, require_finite
from stillgraph.exporters.lowering.oracle import Oracle
from stillgraph.exporters.lowering.registry import composes

State = list[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]  # gets the products of the input and of the hidden state

_MOST_STEPS = 1024
_UNROLLED = f"Unrolled, for up to {_MOST_STEPS:,} steps."


def _lstm_cell(given: Tensor, hidden: Tensor, state: State) -> State:
    enter, forget, new, leave = (given + hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * memory.tanh(), memory]


def _gru_cell(given: Tensor, hidden: Tensor, state: State) -> State:
    (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, -1), hidden.chunk(3, -1)
    candidate = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [(state[0] - candidate) * (keep + own_keep).sigmoid() + candidate]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda given, hidden, state: [(given + hidden).tanh()],
    "rnn_relu": lambda given, hidden, state: [(given + hidden).relu()],
}


def _direction(
    cell: Cell, x: Tensor, is_real: Tensor, state: State, weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, State]:
    """A state stands still outside its sequence."""
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    given, outputs = F.linear(x, weights[0], input_bias), []
    for step in reversed(range(x.shape[0])) if is_reversed else range(x.shape[0]):
        new = cell(given[step], F.linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            new[0] = F.linear(new[0], weights[-1])
        state = [torch.where(is_real[step, :, None], after, before) for after, before in zip(new, state, strict=True)]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if is_reversed else outputs), state


def _layers(
    cell: Cell, x: Tensor, is_real: Tensor, hx: Any, params: Sequence[Tensor], layers: int, directions: int
) -> tuple[Tensor, ...]:
    """`x` is [steps, batch, features], with a fixed number of steps."""
    first, lasts = [hx] if isinstance(hx, Tensor) else hx, []
    each = len(params) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            weights, state = params[place * each : (place + 1) * each], [part[place] for part in first]
            output, last = _direction(cell, x, is_real, state, weights, is_reversed=place % directions == 1)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*lasts, strict=True))


def _all_steps(steps: Any) -> int:
    if most(steps) > _MOST_STEPS:
        raise Unsupported(
            f"This recurrent layer is unrolled, and its sequence may have more than {_MOST_STEPS:,} steps.",
            "Cut the sequence to a bound first, as in x[:200].",
        )
    return most(steps)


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


def _recurrent(
    cell: Cell,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    x: Tensor | None = None,
    batch_first: bool = False,
    data: Tensor | None = None,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if train and dropout and num_layers > 1:
        raise Unsupported("This recurrent layer has dropout on, although the model is in eval mode.")
    rest = hx, params, num_layers, 1 + bidirectional
    if data is not None and batch_sizes is not None:
        _all_steps(batch_sizes.shape[0])
        is_real = _is_real(batch_sizes, (hx if isinstance(hx, Tensor) else hx[0]).shape[1], data)
        output, *last = _layers(cell, _unpacked(data, is_real, 0), is_real, *rest)
        return output[is_real], *last
    assert x is not None
    has_projection = len(params) // (num_layers * (1 + bidirectional)) % 2
    is_in_onnx = cell in (_lstm_cell, _gru_cell) and not has_projection and not scoped.get(Oracle).is_batched
    if is_fixed(*x.shape) and is_in_onnx:
        raise Decline
    x = x.transpose(0, 1) if batch_first else x
    require_all(x.shape[0] > 0, "a recurrent layer gets no steps")
    steps = _all_steps(x.shape[0])
    output, *last = _layers(cell, _filled_up(x, steps), places(steps, x)[:, None] < x.shape[0], *rest)
    output = output[: x.shape[0]]
    return output.transpose(0, 1) if batch_first else output, *last


for _name, _cell in _CELLS.items():
    composes(_name, limit=_UNROLLED)(functools.partial(_recurrent, _cell))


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
