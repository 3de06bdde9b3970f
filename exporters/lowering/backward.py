"""The operators of a backward pass for which torch has no decomposition. Each gives the gradient by a layer's input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import is_fixed, require_finite
from stillgraph.exporters.lowering.registry import composes

_FIXED = "The height and the width must be fixed."


@composes("convolution_backward", limit="Only the gradient by the input, on a fixed height and width.")
def convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, None, None]:
    if any(output_mask[1:]):
        raise Unsupported("This takes the gradient by a convolution's weights, and only that by its input has a rule.")
    if not is_fixed(*x.shape[2:]):
        raise Decline
    axes = x.dim() - 2
    stride, padding, dilation = (list(each) * (axes // len(each)) for each in (stride, padding, dilation))
    windows = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unread = [0 if transposed else (n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in windows]
    slope = torch.convolution(grad_output, weight, None, stride, padding, dilation, not transposed, unread, groups)
    return slope[tuple(map(slice, (None, None, *x.shape[2:])))], None, None


@composes("max_pool2d_with_indices_backward")
def max_pool_backward(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    indices: Tensor,
) -> Tensor:
    return (
        torch.zeros_like(x).flatten(-2).scatter_add(-1, indices.flatten(-2), grad_output.flatten(-2)).reshape(x.shape)
    )


def _through_transposes(slope: Tensor, given: Sequence[Any], forward: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For a layer that is linear along each of its last axes. `forward` applies it to the rows of [n, 1, n]."""
    if not is_fixed(*given):
        raise Decline
    require_finite(slope, "a gradient is not finite")  # a product would spread it
    for axis, size in enumerate(given):
        with oracle.building():
            matrix = forward(torch.eye(size, dtype=slope.dtype, device=slope.device)[:, None], axis)[:, 0]
        place = axis - len(given)
        slope = (slope.transpose(place, -1) @ matrix.T).transpose(place, -1)
    return slope


@composes("avg_pool2d_backward", limit=_FIXED)
def avg_pool_backward(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Tensor:
    def pooled(rows: Tensor, axis: int) -> Tensor:
        size, step, margin = (each[axis % len(each)] for each in (kernel_size, stride or kernel_size, padding))
        return F.avg_pool1d(rows, size, step, margin, ceil_mode, count_include_pad)

    return _through_transposes(grad_output, x.shape[-2:], pooled)


@composes("_adaptive_avg_pool2d_backward", limit=_FIXED)
def adaptive_avg_pool_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    bins = grad_output.shape[-2:]
    return _through_transposes(grad_output, x.shape[-2:], lambda rows, axis: F.adaptive_avg_pool1d(rows, bins[axis]))


def _resize_backward(
    name: str,
    grad_output: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    def resized(rows: Tensor, axis: int) -> Tensor:
        corners = [] if align_corners is None else [align_corners]
        resize = getattr(torch.ops.aten, name).default
        made: Tensor = resize(rows[:, None], [1, output_size[axis]], *corners, None, (scales_h, scales_w)[axis])
        return made[:, 0]

    return _through_transposes(grad_output, input_size[2:], resized)


for _name in ("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"):
    composes(f"{_name}_backward", limit=_FIXED)(functools.partial(_resize_backward, _name))
