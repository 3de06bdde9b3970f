"""The fake quantisation that a model is trained with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import TensorReader, require_all
from stillgraph.exporters.lowering.registry import composes


@composes("fake_quantize_per_tensor_affine")
def fake_quantised(x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    """As eager does, it multiplies by the inverse of the scale, and rounds before it shifts."""
    scale = scale.float() if isinstance(scale, Tensor) else x.new_full((), scale, dtype=torch.float32)
    steps = x * (1 / scale)
    require_all(steps.abs() < 2.0**62, "a value to quantise is NaN or beyond int64", "range")
    is_whole = not isinstance(zero_point, Tensor) or not zero_point.is_floating_point()
    level = steps.round() + zero_point if is_whole else (steps + zero_point).round()
    return ((level.clamp(quant_min, quant_max) - zero_point) * scale).to(x.dtype).reshape(x.shape)


@composes("fake_quantize_per_channel_affine")
def by_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 1 - axis))
    return fake_quantised(x, scale.reshape(shape), zero_point.reshape(shape), quant_min, quant_max)


@composes("fused_moving_avg_obs_fake_quant")
def observed(
    x: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    """Eager's own kernel chooses the scales, on copies of the observer's state."""
    reader, state = scoped.get(TensorReader), (running_min, running_max, scale, zero_point)
    is_from_data = reader.depends_on_data([x])
    if reader.depends_on_data([observer_on, fake_quant_on, *state]) or (is_from_data and observer_on.item()):
        raise Unsupported(
            "This fake quantiser still observes, so each call would change its scale.",
            "Turn that off first: model.apply(torch.ao.quantization.disable_observer).",
        )
    with oracle.building():
        blank = [x.shape[axis] if per_row_fake_quant and axis == ch_axis else 1 for axis in range(x.dim())]
        low, high, scale, zero_point = (tensor.detach().clone() for tensor in state)
        settings = averaging_const, quant_min, quant_max, ch_axis, per_row_fake_quant, symmetric_quant
        given = scale.new_zeros(blank) if is_from_data else x
        torch.fused_moving_avg_obs_fake_quant(
            given, observer_on, fake_quant_on, low, high, scale, zero_point, *settings
        )
    if not fake_quant_on.item():
        return x.clone()
    if per_row_fake_quant:
        return by_channel(x, scale, zero_point, ch_axis, quant_min, quant_max)
    return fake_quantised(x, scale, zero_point, quant_min, quant_max)
