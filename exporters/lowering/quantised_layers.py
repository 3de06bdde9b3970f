"""The layers of `quantize_dynamic`: int8 weights, and inputs that are quantised anew in each call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import with_size
from stillgraph.exporters.lowering.composing import unrolled
from stillgraph.exporters.lowering.extremes import require_finite
from stillgraph.exporters.lowering.foreign import layer
from stillgraph.exporters.lowering.registry import composes, lowers
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant

quantized: Any = torch.ops.quantized

_ENGINES = ("x86", "fbgemm")
_STEPS = 127  # of 7 bits, with which no pair of products can saturate
_SMALLEST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1
_LIMIT = "On the engines x86 and fbgemm."


def integer_product(levels: Tensor, weight: Tensor) -> Tensor:
    return (levels.double() @ weight.double()).int()


def _grid(x: Node) -> tuple[Node, Node]:
    """The scale and the zero point that torch chooses for this tensor."""
    flat = ops.concat([ops.flatten(x), ops.full([1], 0, x.dtype)], 0)
    low, high = (ops.cast(ops.reduce(flat, kind, [0]), torch.float64) for kind in ("min", "max"))
    scale = ops.div(ops.sub(high, low), _STEPS)
    scale = ops.where(ops.lt(scale, 1 / torch.finfo(torch.float32).max), _SCALE_OF_ZEROS, scale)
    zero = ops.pointwise(prims.ROUND, ops.div(ops.sub(0, low), scale))
    return ops.maximum(ops.cast(scale, torch.float32), _SMALLEST_SCALE), ops.cast(zero, torch.float32)


@lowers("quantized::linear_dynamic", limit=_LIMIT)
def linear_dynamic(X: Node, W_prepack: Any, reduce_range: bool) -> Node:
    weight, bias = quantized.linear_unpack(W_prepack)
    is_by_channel = weight.qscheme() == torch.per_channel_affine
    is_symmetric = not (weight.q_per_channel_zero_points().any() if is_by_channel else weight.q_zero_point())
    if torch.backends.quantized.engine not in _ENGINES or not reduce_range or not is_symmetric:
        raise Unsupported(
            "This quantised layer is followed only with symmetric weights and 7-bit inputs, on x86 or fbgemm.",
            'Export the model as it was before quantize_dynamic(), with precision="int8".',
        )
    x = with_size(X, X.rank - 1, weight.shape[1], "a quantised layer gets another number of features")
    require_finite(x, "a value to quantise")
    (scale, zero), whole = _grid(x), weight.int_repr().T.contiguous()
    levels = ops.add(ops.pointwise(prims.ROUND, ops.mul(x, ops.div(1, scale))), zero)
    levels = ops.cast(ops.pointwise(prims.CLIP, levels, low=0.0, high=255.0), torch.uint8)
    call = BoundFunction.of(integer_product, levels, constant(whole))
    total = layer("integer_product", call, (*x.shape[:-1], len(weight)), torch.int32, free_axes=x.rank - 1)
    total = ops.sub(total, ops.mul(ops.cast(zero, torch.int32), constant(whole.sum(0, dtype=torch.int32))))
    scales = weight.q_per_channel_scales() if is_by_channel else torch.tensor(weight.q_scale())
    result = ops.mul(ops.cast(total, torch.float32), ops.mul(scale, constant(scales.float())))
    return result if bias is None else ops.add(result, constant(bias.detach()))


@composes("quantized::linear_relu_dynamic", limit=_LIMIT)
def linear_relu_dynamic(X: Tensor, W_prepack: Any, reduce_range: bool) -> Any:
    return quantized.linear_dynamic(X, W_prepack, reduce_range).relu()


@composes("quantized::linear_dynamic_fp16")
def linear_dynamic_fp16(X: Tensor, W_prepack: Any) -> Tensor:
    with oracle.building():
        weight, bias = quantized.linear_unpack_fp16(W_prepack)
    return torch.nn.functional.linear(X, weight, bias)


def _lstm_step(given: Tensor, own: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    enter, forget, new, leave = (own + given).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru_step(given: Tensor, own: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, 1), own.chunk(3, 1)
    new = (new + own_new * (own_reset + reset).sigmoid()).tanh()
    return [(state[0] - new) * (own_update + update).sigmoid() + new]


def _recurrent(
    step: Any,
    x: Tensor,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    dtype: torch.dtype | None = None,
    use_dynamic: bool = True,
) -> tuple[Tensor, ...]:
    """Each step quantises the state anew, so no runtime's own operator computes the same."""
    x, starts, lasts = x.transpose(0, 1) if batch_first else x, [hx] if isinstance(hx, Tensor) else hx, []
    steps = unrolled(x.shape[0], ops.MOST_UNROLLED_STEPS, "The length of a quantised recurrent layer's sequence")
    for first in range(0, len(params), 1 + bidirectional):
        outputs = []
        for place in range(first, first + 1 + bidirectional):
            kind, _, _, _, (of_input, of_state) = params[place].__getstate__()[0]
            linear = quantized.linear_dynamic_fp16
            linear = (
                linear if kind == "quantized_fp16" else functools.partial(quantized.linear_dynamic, reduce_range=True)
            )
            given, state, made = linear(x, of_input), [start[place] for start in starts], {}
            for at in range(steps)[:: 1 if place == first else -1]:
                state = step(given[at], linear(state[0], of_state), state)
                made[at] = state[0]
            outputs.append(torch.stack([made[at] for at in range(steps)]))
            lasts.append(state)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


for _name, _step in (("quantized_lstm.input", _lstm_step), ("quantized_gru.input", _gru_step)):
    composes(_name, limit=f"{_LIMIT} Unrolled, on a fixed length.")(functools.partial(_recurrent, _step))
