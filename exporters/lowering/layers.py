"""Normalisation and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph._base.refusals import Unsupported
from stillgraph._torch import releases
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.lowering.common import Decline, is_nan, require_equal, widened
from stillgraph.exporters.lowering.extremes import require_no_overflow
from stillgraph.exporters.lowering.foreign import layer
from stillgraph.exporters.lowering.moments import Moments, checked_moments
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import composes, lowers
from stillgraph.rewrites.analysis.magnitudes import magnitude
from stillgraph.rewrites.ir import ops, probes, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, scalar

_NORMALISED = "a value that is normalised"
_SMALL_GROUP = 1 << 15  # entries; up to here, a runtime's plain sum of their squares is within 4e-5
_SHORT_ROW = 1 << 13  # entries; up to here, two plain sums find the mean of a flat row exactly
_FLAT = 2.0**-17  # of the largest entry: a mean so near to it differs by the rounding of its sum


def _affine(x: Node, weight: Node | None, bias: Node | None, dtype: torch.dtype, by_channel: bool = True) -> Node:
    for values, combine in ((weight, ops.mul), (bias, ops.add)):
        if values is not None:
            values = ops.cast(values, x.dtype)
            x = combine(x, ops.along(values, 1, x.rank) if by_channel else values)
    return ops.cast(x, dtype)


def _or_defaults(scale: Node | None, shift: Node | None, dtype: torch.dtype) -> tuple[Node, Node]:
    return ops.cast(scale or scalar(1, dtype), dtype), ops.cast(shift or scalar(0, dtype), dtype)


def _rounded_shift(levels: Node, scale: Node, shift: Node, eps: float) -> Node:
    """torch's kernels compute `x * a + b`. A flat channel then shows how `b` was rounded: 0.001 at a level of 100.

    `levels` is 0 where a channel is not flat.
    """
    if levels.dtype != torch.float32 or eps <= 0:
        return shift
    levels = ops.expand(levels, ops.broadcast_shape([levels.shape, scale.shape]))  # once, and not in each step
    return ops.sub(shift, ops.pointwise(prims.ROUNDING_ERROR, levels, ops.mul(scale, -1 / math.sqrt(eps)), shift))


def _standardised(found: Moments, scale: Node | None, shift: Node | None, eps: float, is_fused: bool = False) -> Node:
    """`scale` and `shift` broadcast with the statistics. A kernel that `is_fused` does not centre first."""
    scale, shift = _or_defaults(scale, shift, found.mean.dtype)
    if is_fused:
        shift = _rounded_shift(ops.where(ops.eq(ops.add(found.variance(), eps), eps), found.mean, 0), scale, shift, eps)
    factor = ops.mul(found.factor(eps), scale)
    return ops.add(ops.mul(found.deviations, factor), ops.sub(shift, ops.mul(found.rest, factor)))


def _normalised(x: Node, axes: Sequence[int], weight: Node | None, bias: Node | None, eps: float) -> Node:
    scale, shift = (given and ops.along(given, 1, x.rank) for given in (weight, bias))
    return ops.cast(_standardised(checked_moments(x, axes), scale, shift, eps, is_fused=True), x.dtype)


@lowers("batch_norm")
def batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    training: bool,
    eps: float,
) -> Node:
    if 0 in x.shape:
        return x
    if training and running_mean is not None:
        raise Decline  # it writes to its statistics
    if training or running_mean is None or running_var is None:
        return _normalised(x, [0, *range(2, x.rank)], weight, bias, eps)
    require_equal(x.shape[1], running_mean.shape[0], "the number of channels does not match")
    mean, variance = ops.cast(running_mean, torch.float64), ops.cast(running_var, torch.float64)
    scale = ops.pointwise(prims.RECIPROCAL, ops.pointwise(prims.SQRT, ops.add(variance, eps)))
    scale = scale if weight is None else ops.mul(scale, ops.cast(weight, torch.float64))
    shift = ops.sub(0 if bias is None else ops.cast(bias, torch.float64), ops.mul(mean, scale))
    return _affine(ops.cast(x, widened(x.dtype)), scale, shift, x.dtype)


@lowers("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def native_batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    training: bool = False,
) -> tuple[Node, Node, Node]:
    found = checked_moments(x, [0, *range(2, x.rank)]) if training else None
    statistics = [found.mean, found.factor(eps)] if found else [ops.full([0], 0, x.dtype)] * 2
    mean, factor = (ops.cast(ops.flatten(value), x.dtype) for value in statistics)
    kept = (None, None) if training else (running_mean, running_var)
    return batch_norm(x, weight, bias, *kept, training, eps), mean, factor


@lowers("instance_norm")
def instance_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    use_input_stats: bool,
    eps: float,
) -> Node:
    if not use_input_stats:
        return batch_norm(x, weight, bias, running_mean, running_var, False, eps)
    if running_mean is not None:
        raise Decline  # it writes to its statistics
    return _normalised(x, range(2, x.rank), weight, bias, eps)


def _track(running_mean: Tensor, running_var: Tensor, x: Tensor, axes: list[int], momentum: float) -> None:
    for kept, seen in zip((running_var, running_mean), torch.var_mean(x, axes), strict=True):
        kept.copy_(kept * (1 - momentum) + seen.reshape(-1, kept.shape[0]).mean(0) * momentum)


@composes("batch_norm")
def tracking_batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    _track(running_mean, running_var, x, [0, *range(2, x.dim())], momentum)
    return torch.batch_norm(x, weight, bias, None, None, True, momentum, eps, False)


@composes("instance_norm")
def tracking_instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Tensor,
    running_var: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    _track(running_mean, running_var, x, list(range(2, x.dim())), momentum)
    return torch.instance_norm(x, weight, bias, None, None, True, momentum, eps, False)


def has_norm_layer(x: Node) -> bool:
    return x.is_static and x.dtype == torch.float32 and 0 not in x.shape


def norm_layer(rows: Node, eps: float) -> Node:
    """ONNX's own operator, on [batch, groups, entries]. Its sums are plain ones."""
    return layer("instance_norm", BoundFunction.of(F.group_norm, rows, rows.dims[1], eps=eps), rows.shape, eps=eps)


@lowers("group_norm")
def group_norm(x: Node, num_groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    require(sizes.equal(sizes.mod(x.shape[1], num_groups), 0), "the channels do not divide into the groups")
    if not releases.normalises_no_positions():
        require(sizes.less(0, sizes.product(x.shape[2:])), "group_norm of no positions")
    if has_norm_layer(x) and math.prod(x.dims[1:]) <= num_groups * _SMALL_GROUP:
        return _in_small_groups(x, num_groups, weight, bias, eps)
    return _in_groups(x, num_groups, weight, bias, eps)[0]


def _in_small_groups(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    """The operator is faster, and accurate enough on values that are nearly centred already."""
    rows = ops.reshape(x, (x.shape[0], groups, math.prod(x.dims[1:]) // groups))
    estimate, peak = (ops.reduce(rows, kind, [2], keep=True) for kind in ("mean", "max"))
    height = ops.sub(peak, estimate)  # no entry is further from the mean than this, times their number
    require_no_overflow(probes.without_nan(ops.mul(height, rows.dims[2] ** 1.5)), _NORMALISED)
    normed = ops.reshape(norm_layer(ops.sub(rows, estimate), eps), x.shape)
    is_never_flat = x.op is prims.CONV and x.dims[1] > groups  # each channel has a level of its own
    if is_never_flat or (weight is None and bias is None):
        return _affine(normed, weight, bias, x.dtype)
    levels = ops.where(ops.le(height, ops.mul(ops.pointwise(prims.ABS, peak), _FLAT)), peak, 0)
    split = groups, x.dims[1] // groups
    scale, shift = (ops.reshape(ops.expand(y, x.shape[1:2]), split) for y in _or_defaults(weight, bias, x.dtype))
    shift = ops.expand(_rounded_shift(levels, scale, shift, eps), (x.shape[0], *split))
    return ops.add(_affine(normed, weight, None, x.dtype), ops.reshape(shift, (*x.shape[:2], *[1] * (x.rank - 2))))


def _in_groups(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float) -> tuple[Node, Moments]:
    split = groups, sizes.floor_div(x.shape[1], groups)
    grouped = ops.reshape(x, ops.replaced(x.shape, 1, *split))
    found = checked_moments(grouped, range(2, grouped.rank))
    scale, shift = (given and ops.reshape(given, (*split, *[1] * (x.rank - 2))) for given in (weight, bias))
    return ops.cast(ops.reshape(_standardised(found, scale, shift, eps, bool(weight or bias)), x.shape), x.dtype), found


@lowers("native_group_norm")
def native_group_norm(
    x: Node, weight: Node | None, bias: Node | None, N: Size, C: Size, HxW: Size, group: int, eps: float
) -> tuple[Node, ...]:
    result, found = _in_groups(x, group, weight, bias, eps)
    return result, *(ops.cast(ops.reshape(y, (x.shape[0], group)), x.dtype) for y in (found.mean, found.factor(eps)))


@lowers("native_layer_norm")
def native_layer_norm(
    x: Node, normalized_shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    first = x.rank - len(normalized_shape)
    for own, size in zip(x.shape[first:], normalized_shape, strict=True):
        require_equal(own, size, "the shape to normalise does not match")
    found = checked_moments(x, range(first, x.rank))
    return (
        _affine(_standardised(found, None, None, eps), weight, bias, x.dtype, by_channel=False),
        ops.cast(found.mean, x.dtype),
        ops.cast(found.factor(eps), x.dtype),
    )


@lowers("layer_norm")
def checked_layer_norm(
    x: Node, normalized_shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> Node:
    """For a short row, the operator. torch's sum of squares may overflow where that of a runtime does not."""
    axes = range(x.rank - len(normalized_shape), x.rank)
    if not isinstance(entries := sizes.product(x.shape[axes.start :]), int) or entries > _SHORT_ROW:
        return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]
    if magnitude(x).is_moderate:
        return layer_norm(x, normalized_shape, weight, bias, eps)
    squares = ops.reduce(ops.cast(x, widened(x.dtype)), "probe_squares", axes)
    is_alike = ops.either(probes.is_sound(squares), is_nan(squares))  # a row with a NaN is all NaN in both
    require(ops.invert(ops.any_of(ops.invert(is_alike))), f"{_NORMALISED} is infinite or huge", "range")
    return layer_norm(x, normalized_shape, weight, bias, eps)


def layer_norm(x: Node, normalized_shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float) -> Node:
    first = x.rank - len(normalized_shape)
    shape = x.shape[first:]
    if shape != tuple(normalized_shape) or not all(isinstance(size, int) for size in shape):
        return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]
    scale, shift = (
        ops.cast(given or ops.full(shape, value, x.dtype), x.dtype) for given, value in ((weight, 1), (bias, 0))
    )
    return layer(
        "layer_norm", BoundFunction.of(F.layer_norm, x, shape, scale, shift, eps), x.shape, free_axes=first, eps=eps
    )


@lowers(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout",
    view=True,
    limit="Refused in training mode.",
)
def dropout(x: Node, p: float, train: bool) -> Node:
    if train and (p == 1 or 0 in x.shape):
        raise Decline  # nothing is drawn, and torch's definition serves
    return _unless_dropping(x, p, train)


def _unless_dropping(x: Node, p: float, train: bool | None) -> Node:
    if p and train is not False:
        raise Unsupported("This dropout is on although the model is in eval mode.", "Pass training=self.training.")
    return x


@lowers("native_dropout", limit="Refused in training mode.")
def native_dropout(x: Node, p: float, train: bool | None) -> tuple[Node, Node]:
    return _unless_dropping(x, p, train), ops.full(x.shape, True, torch.bool)
