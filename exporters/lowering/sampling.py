"""Reading between pixels: volumes, deformable convolutions, and convolutions whose weights depend on the data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import is_fixed, places, require_all, require_finite
from stillgraph.exporters.lowering.registry import composes

_NEAREST, _ZEROS, _REFLECTION = 1, 0, 2  # torch's numbers for the modes of `grid_sample`
_FARTHEST = 1e4


def _pixel(coordinate: Tensor, size: Any, padding_mode: int, align_corners: bool) -> Tensor:
    pixel = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if padding_mode == _REFLECTION:
        low, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        pixel = span - ((pixel - low).abs().fmod(2 * span) - span).abs() + low
    return pixel if padding_mode == _ZEROS else pixel.clamp(0, size - 1)


def _neighbours(pixel: Tensor, is_nearest: bool) -> list[tuple[Tensor, Tensor]]:
    """Each place, with its weight."""
    if is_nearest:
        return [(pixel.round(), torch.ones_like(pixel))]
    low = pixel.floor()
    return [(low, low + 1 - pixel), (low + 1, pixel - low)]


def _read(x: Tensor, pixels: Sequence[Tensor], is_nearest: bool = False) -> Tensor:
    """`x` is [batch, channels, ...], and each axis's pixels are [batch, points]. Outside, it is zero."""
    flat, terms = x.flatten(2), []
    for corner in itertools.product(*(_neighbours(pixel, is_nearest) for pixel in pixels)):
        index: Any = 0
        inside = []
        for (place, _), size in zip(corner, x.shape[2:], strict=True):
            index = index * size + place.clamp(0, size - 1).long().clamp(0, size - 1)
            inside.append((place >= 0) & (place <= size - 1))
        values = flat.gather(2, index[:, None].expand(-1, x.shape[1], -1))
        weight = functools.reduce(torch.mul, (weight for _, weight in corner))
        terms.append(torch.where(functools.reduce(torch.logical_and, inside)[:, None], values * weight[:, None], 0))
    return functools.reduce(torch.add, terms)


@composes("grid_sampler grid_sampler_2d grid_sampler_3d", limit="Bicubic sampling needs an image of fixed size.")
def grid_sample(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    if interpolation_mode > _NEAREST or grid.shape[-1] != x.dim() - 2:
        raise Decline
    require_all(x.shape[0] == grid.shape[0], "the batch sizes of grid_sample do not match")
    require_all(math.prod(x.shape[2:]) > 0, "grid_sample of no pixels")
    require_all(grid.abs() < _FARTHEST, "a coordinate is NaN or lies very far outside", "range")
    coordinates = zip(grid.flatten(1, -2).unbind(-1)[::-1], x.shape[2:], strict=True)
    pixels = [_pixel(coordinate, size, padding_mode, align_corners) for coordinate, size in coordinates]
    return _read(x, pixels, interpolation_mode == _NEAREST).unflatten(2, grid.shape[1:-1])


def _mixed(columns: Tensor, weight: Tensor, groups: Any) -> Tensor:
    """`columns` is [batch, channels, taps, points]. Gives [batch, outputs, points]."""
    batch, channels, taps, points = columns.shape
    require_all(groups > 0, "a convolution has no groups")
    require_all(channels == weight.shape[1] * groups, "the channels do not match")
    require_all(weight.shape[0] > 0, "a convolution has no outputs")
    require_all(channels > 0, "a convolution has no channels", "range")
    depth, outputs = weight.shape[1] * taps, weight.shape[0] // torch.sym_max(groups, 1)
    return (weight.reshape(groups, outputs, depth) @ columns.reshape(batch, groups, depth, points)).flatten(1, 2)


@composes("torchvision::deform_conv2d")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    (batch, channels), kernel, extents = x.shape[:2], weight.shape[2:], offset.shape[2:]
    taps, points, sets = math.prod(kernel), math.prod(extents), batch * offset_groups
    require_all(offset.shape[0] == batch, "the batch sizes of a deformable convolution do not match")
    require_finite(offset, "an offset is NaN or infinite")
    shifts, pixels = offset.reshape(sets, *kernel, 2, *extents), []
    for axis, (stride, pad, dilation) in enumerate([(stride_h, pad_h, dilation_h), (stride_w, pad_w, dilation_w)]):
        fitting = (x.shape[2 + axis] + 2 * pad - dilation * (kernel[axis] - 1) - 1) // stride + 1
        require_all(extents[axis] == fitting, "the offsets do not match the size of the result")
        within = (places(kernel[axis], x) * dilation).reshape(-1, *[1] * (3 - axis))
        starts = (places(extents[axis], x) * stride - pad).reshape(extents[axis], *[1] * (1 - axis))
        pixels.append((shifts[:, :, :, axis] + (within + starts)).flatten(1))
    columns = _read(x.reshape(sets, channels // offset_groups, *x.shape[2:]), pixels)
    if use_mask:
        columns = columns * mask.reshape(sets, 1, taps * points)
    return (_mixed(columns.reshape(batch, channels, taps, points), weight, groups) + bias[:, None]).unflatten(
        2, extents
    )


def _spread_out(x: Tensor, strides: Sequence[int]) -> Tensor:
    """With zeros between its pixels."""
    for axis, stride in enumerate(strides, 2):
        spread = torch.stack([x, *[torch.zeros_like(x)] * (stride - 1)], axis + 1).flatten(axis, axis + 1)
        x = spread.narrow(axis, 0, spread.shape[axis] - stride + 1)
    return x


def _each(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes if len(values) == 1 else 1)


@composes("convolution", limit="The kernel's own size must be fixed.")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: Any,
) -> Tensor:
    """Where the data decides the channels or the groups, it is a product with each window's pixels."""
    kernel = weight.shape[2:]
    if not is_fixed(*kernel):
        raise Decline
    stride, padding, dilation, extra = (_each(v, len(kernel)) for v in (stride, padding, dilation, output_padding))
    reaches = [spacing * (size - 1) for size, spacing in zip(kernel, dilation, strict=True)]
    if transposed:
        x, stride = _spread_out(x, stride), [1] * len(kernel)
        padding = [reach - cut for reach, cut in zip(reaches, padding, strict=True)]
        grouped = weight.unflatten(0, (groups, weight.shape[0] // torch.sym_max(groups, 1)))
        weight = grouped.transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    sides = zip(padding[::-1], extra[::-1], strict=True)
    x = F.pad(x, [side for pad, more in sides for side in (pad, pad + more * transposed)])
    for axis, (reach, step, spacing) in enumerate(zip(reaches, stride, dilation, strict=True), 2):
        x = x.unfold(axis, reach + 1, step)[..., ::spacing]
    extents = x.shape[2 : 2 + len(kernel)]
    result = _mixed(x.flatten(2 + len(kernel)).flatten(2, -2).mT, weight, groups)
    return (result if bias is None else result + bias[:, None]).unflatten(2, extents)
