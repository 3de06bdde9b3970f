"""OpenCV's arithmetic for resizing and for colours, on tensors of height by width by channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering.composing import is_fixed, require_all

NEAREST, LINEAR, AREA = 0, 1, 3
_ONE = 2048  # weights are in fixed point


def _down(x: Tensor, bits: int) -> Tensor:
    """`x >> bits`, for which ONNX has no operator on signed integers."""
    return x.div(1 << bits, rounding_mode="floor")


def _steps(picture: Tensor, size: Any, factors: Any) -> list[Any]:
    """How many pixels of the source one of the result spans, down and across."""
    return [1 / factor for factor in factors or (size[0] / picture.shape[0], size[1] / picture.shape[1])]


def require_no_halving(picture: Tensor, size: Any, factors: Any, interpolation: int) -> None:
    """For sizes from the data. To halve a picture OpenCV takes means, which is the same only in the usual cases."""
    if interpolation == LINEAR and (factors == (0.5, 0.5) or picture.shape[2] not in (1, 3, 4)):
        is_halved = factors == (0.5, 0.5) or (picture.shape[0] == 2 * size[0]) & (picture.shape[1] == 2 * size[1])
        is_even = (picture.shape[0] % 2 == 0) & (picture.shape[1] % 2 == 0) & (picture.shape[2] in (1, 3, 4))
        require_all(torch.as_tensor(is_even) | ~torch.as_tensor(is_halved), "OpenCV halves this otherwise", "range")


def resized(picture: Tensor, size: Any, factors: Any, interpolation: int) -> Tensor:
    steps, are_fixed = _steps(picture, size, factors), is_fixed(*picture.shape, *size)
    if are_fixed and tuple(picture.shape[:2]) == tuple(size):
        return picture
    if interpolation == NEAREST:
        for axis in (0, 1):
            places = (torch.arange(size[axis]).double() * steps[axis]).floor().long()
            picture = picture.index_select(axis, places.clamp(0, picture.shape[axis] - 1))
        return picture
    if are_fixed and (steps == [2, 2] or (interpolation == AREA and min(steps) >= 1)):
        is_whole = all(abs(step - round(step)) < 2.3e-16 for step in steps)
        return _block_means(picture, size, list(map(round, steps))) if is_whole else _area_means(picture, size, steps)
    return _interpolated(picture, size, steps, interpolation == AREA)


def _taps(length: Any, count: Any, step: Any, is_area: bool, is_across: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each pixel of the result, the two that it lies between, and the share of the second."""
    places = torch.arange(count).double()
    if is_area:
        before = (places * step).floor()
        share = ((places + 1) - (before + 1) * (1 / step)).float()
        share = torch.where(share <= 0, 0, share - share.floor())
    else:
        source = ((places + 0.5) * step - 0.5).float()
        share = source - (before := source.floor())
    first = before.long()
    share = torch.where((first < 0) | (first >= length - 1), 0, share) if is_across else share
    return first.clamp(0, length - 1), (first + 1).clamp(0, length - 1), share


def _interpolated(picture: Tensor, size: Any, steps: list[Any], is_area: bool) -> Tensor:
    (top, bottom, down), (left, right, across) = (
        _taps(picture.shape[axis], size[axis], steps[axis], is_area, is_across=bool(axis)) for axis in (0, 1)
    )
    channels = picture.shape[2]
    columns = [(side[:, None] * channels + torch.arange(channels)).flatten() for side in (left, right)]
    weights: list[Tensor] = [share.repeat_interleave(channels) for share in (1 - across, across)]
    weights += [(1 - down)[:, None], down[:, None]]
    is_whole = not picture.is_floating_point()
    weights = [(x * _ONE).round().int() if is_whole else x.to(picture.dtype) for x in weights]
    # Runtimes gather whole rows fast, and single entries slowly.
    lying = picture.flatten(1).t()
    first, second = (
        lying[places].to(weights[0].dtype) * x[:, None] for places, x in zip(columns, weights, strict=False)
    )
    rows = (first + second).t()
    if not is_whole:
        return (rows[top] * weights[2] + rows[bottom] * weights[3]).unflatten(1, (size[1], channels))
    rows = _cut(rows, 4)
    total = _cut(rows[top] * weights[2], 16) + _cut(rows[bottom] * weights[3], 16)
    return _cut(total + 2, 2).to(picture.dtype).unflatten(1, (size[1], channels))


def _cut(x: Tensor, bits: int) -> Tensor:
    """`_down` for what is not negative."""
    return x.div(1 << bits, rounding_mode="trunc")


def _block_means(picture: Tensor, size: Any, steps: list[int]) -> Tensor:
    if tuple(picture.shape[:2]) != (size[0] * steps[0], size[1] * steps[1]):
        raise Unsupported(
            "cv2.resize is not followed for whole factors that leave a rest.", "Give it the size instead."
        )
    blocks = picture.unflatten(1, (-1, steps[1])).unflatten(0, (-1, steps[0]))
    if picture.is_floating_point():
        return blocks.mean((1, 3))
    totals = blocks.sum((1, 3), dtype=torch.int32)
    if steps == [2, 2] and picture.shape[2] in (1, 3, 4):
        return _cut(totals + 2, 2).to(picture.dtype)
    return (totals.float() * (1 / math.prod(steps))).round().to(picture.dtype)


def _spans(length: int, count: int, step: float) -> tuple[Tensor, Tensor]:
    """The pixels that each of the result covers, and their weights, as tables with a column for each."""
    spans = []
    for start in (place * step for place in range(count)):
        end, width = start + step, min(step, length - start)
        last = min(math.floor(end), length - 1)
        first = min(math.ceil(start), last)
        covered = [(first - 1, first - start)] * (first - start > 1e-3) + [(at, 1.0) for at in range(first, last)]
        covered += [(last, min(end - last, 1.0, width))] * (end - last > 1e-3)
        spans.append([(at, share / width) for at, share in covered])
    most = max(map(len, spans))
    table = torch.tensor([span + [(span[-1][0], 0.0)] * (most - len(span)) for span in spans], dtype=torch.float64)
    return table[..., 0].long().t(), table[..., 1].float().t()


def _area_means(picture: Tensor, size: Any, steps: list[float]) -> Tensor:
    """Term by term, since the order decides how a mean near a half is rounded."""
    means = picture if picture.is_floating_point() else picture.float()
    for axis in (1, 0):
        rows = means.transpose(0, 1)
        terms = zip(*_spans(picture.shape[axis], size[axis], steps[axis]), strict=True)
        means = functools.reduce(torch.add, (rows[places] * weights[:, None, None] for places, weights in terms))
    return means if picture.is_floating_point() else means.round().to(picture.dtype)


def _channels(order: list[int], has_alpha: bool = False) -> Callable[[Tensor], Tensor]:
    def conversion(picture: Tensor) -> Tensor:
        colours = picture[..., order]
        opaque = 1 if picture.is_floating_point() else 255
        return torch.nn.functional.pad(colours, (0, 1), value=opaque) if has_alpha else colours

    return conversion


def _planes(picture: Tensor, red: int) -> list[Tensor]:
    """Red, green and blue."""
    planes = [picture[..., at] for at in (red, 1, 2 - red)]
    return planes if picture.is_floating_point() else [plane.int() for plane in planes]


def _grey(red: int, picture: Tensor) -> Tensor:
    r, g, b = _planes(picture, red)
    if picture.is_floating_point():
        return (r * 0.299 + g * 0.587 + b * 0.114)[..., None]
    return _cut(r * 9798 + g * 19235 + b * 3735 + (1 << 14), 15).to(picture.dtype)[..., None]


def _levels(picture: Tensor, red: int) -> list[Tensor]:
    if picture.dtype != torch.uint8:
        raise Unsupported("This conversion of colours is followed on uint8 only.")
    return _planes(picture, red)


def _ycrcb(red: int, picture: Tensor) -> Tensor:
    r, g, b = _levels(picture, red)
    luma = _cut(r * 4899 + g * 9617 + b * 1868 + (1 << 13), 14)
    chroma = [_down((x - luma) * scale + (1 << 13), 14) + 128 for x, scale in ((r, 11682), (b, 9241))]
    return torch.stack([luma, *chroma], 2).clamp(0, 255).to(torch.uint8)


def _hsv(red: int, picture: Tensor) -> Tensor:
    r, g, b = _levels(picture, red)
    value = torch.maximum(torch.maximum(r, g), b)
    spread = value - torch.minimum(torch.minimum(r, g), b)
    shares = 4096 / torch.arange(256, dtype=torch.float64).clamp(min=1)
    saturation = _cut(spread * (255 * shares).round().int()[value] + 2048, 12)
    sector = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * spread, r - g + 4 * spread))
    hue = _down(sector * (30 * shares).round().int()[spread] + 2048, 12)
    return torch.stack([torch.where(hue < 0, hue + 180, hue), saturation, value], 2).to(torch.uint8)


# With the numbers of channels that each takes. RGB2BGR and the like are other names of these.
CONVERSIONS: dict[str, tuple[tuple[int, ...], Callable[[Tensor], Tensor]]] = {
    "BGR2RGB": ((3, 4), _channels([2, 1, 0])),
    "BGRA2BGR": ((3, 4), _channels([0, 1, 2])),
    "BGRA2RGB": ((3, 4), _channels([2, 1, 0])),
    "BGR2BGRA": ((3,), _channels([0, 1, 2], has_alpha=True)),
    "BGR2RGBA": ((3,), _channels([2, 1, 0], has_alpha=True)),
    "BGRA2RGBA": ((4,), _channels([2, 1, 0, 3])),
    "GRAY2BGR": ((1,), _channels([0, 0, 0])),
    "GRAY2BGRA": ((1,), _channels([0, 0, 0], has_alpha=True)),
}
for _name, _red in (("BGR", 2), ("RGB", 0)):
    CONVERSIONS[f"{_name}A2GRAY"] = (3, 4), functools.partial(_grey, _red)
    for _space, _conversion in (("GRAY", _grey), ("HSV", _hsv), ("YCrCb", _ycrcb)):
        CONVERSIONS[f"{_name}2{_space}"] = (3, 4), functools.partial(_conversion, _red)
