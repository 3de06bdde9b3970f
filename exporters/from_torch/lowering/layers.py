"""Normalisation and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.from_torch.lowering.common import Decline, require_equal, widened
from stillgraph.exporters.from_torch.lowering.foreign import layer
from stillgraph.exporters.from_torch.lowering.reductions import moments
from stillgraph.exporters.from_torch.lowering.registry import composes, lowers
from stillgraph.exporters.from_torch.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size


def _standardised(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    """`x` with mean 0 and variance 1 over `axes`; then the mean, and the factor that did it."""
    x = ops.cast(x, widened(x.dtype))
    variance, mean = moments(x, list(axes))
    factor = ops.pointwise(prims.RECIPROCAL, ops.pointwise(prims.SQRT, ops.add(variance, eps)))
    return ops.mul(ops.sub(x, mean), factor), mean, factor


def _affine(x: Node, weight: Node | None, bias: Node | None, dtype: torch.dtype, by_channel: bool = True) -> Node:
    for values, combine in ((weight, ops.mul), (bias, ops.add)):
        if values is not None:
            values = ops.cast(values, x.dtype)
            x = combine(x, ops.along(values, 1, x.rank) if by_channel else values)
    return ops.cast(x, dtype)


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
        return _affine(_standardised(x, [0, *range(2, x.rank)], eps)[0], weight, bias, x.dtype)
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
    statistics = _standardised(x, [0, *range(2, x.rank)], eps)[1:] if training else [ops.full([0], 0, x.dtype)] * 2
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
    return _affine(_standardised(x, range(2, x.rank), eps)[0], weight, bias, x.dtype)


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


def _by_group(x: Node, groups: int, eps: float) -> tuple[Node, Node, Node]:
    grouped = ops.reshape(x, ops.replaced(x.shape, 1, groups, sizes.floor_div(x.shape[1], groups)))
    result, mean, factor = _standardised(grouped, range(2, grouped.rank), eps)
    return (
        ops.reshape(result, x.shape),
        ops.reshape(mean, grouped.shape[:2]),
        ops.reshape(factor, grouped.shape[:2]),
    )


@lowers("group_norm")
def group_norm(x: Node, num_groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    require(sizes.equal(sizes.mod(x.shape[1], num_groups), 0), "the channels do not divide into the groups")
    require(sizes.less(0, sizes.product(x.shape[2:])), "group_norm of no positions")
    if not x.is_static or x.dtype != torch.float32 or 0 in x.shape:
        return _affine(_by_group(x, num_groups, eps)[0], weight, bias, x.dtype)
    grouped = ops.reshape(x, (x.shape[0], num_groups, sizes.floor_div(sizes.product(x.shape[1:]), num_groups)))
    normed = layer(
        "instance_norm", BoundFunction.of(F.group_norm, grouped, num_groups, eps=eps), grouped.shape, eps=eps
    )
    return _affine(ops.reshape(normed, x.shape), weight, bias, x.dtype)


@lowers("native_group_norm")
def native_group_norm(
    x: Node, weight: Node | None, bias: Node | None, N: Size, C: Size, HxW: Size, group: int, eps: float
) -> tuple[Node, Node, Node]:
    result, mean, factor = _by_group(x, group, eps)
    return _affine(result, weight, bias, x.dtype), ops.cast(mean, x.dtype), ops.cast(factor, x.dtype)


@lowers("native_layer_norm")
def native_layer_norm(
    x: Node, normalized_shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    first = x.rank - len(normalized_shape)
    for own, size in zip(x.shape[first:], normalized_shape, strict=True):
        require_equal(own, size, "the shape to normalise does not match")
    result, mean, factor = _standardised(x, range(first, x.rank), eps)
    return (
        _affine(result, weight, bias, x.dtype, by_channel=False),
        ops.cast(mean, x.dtype),
        ops.cast(factor, x.dtype),
    )


@lowers("layer_norm")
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
