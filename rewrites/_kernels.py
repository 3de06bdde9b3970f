"""What each primitive means, in torch. Folds constants, follows samples and locates mismatches.

A kernel gets the result's shape, then the node's inputs and attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Kernel = Callable[..., Tensor]
Dims = list[int]

# Up to this many boxes, `batched_nms` moves each class to a place of its own. That rounds the
# coordinates, which decides overlaps near the threshold. We round alike, and still compare classes.
SHIFTED_BOXES = 1000


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


_AS_IN_TORCH = (
    "add sub mul pow fmod minimum maximum eq lt le where neg abs exp log sqrt reciprocal sin cos tan asin "
    "acos atan sinh cosh asinh acosh atanh tanh erf sigmoid relu floor ceil round sign "
    "bitwise_and bitwise_or bitwise_xor"
)
POINTWISE: dict[str, Kernel] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "div": _divide,  # truncates integers
    "mod": torch.remainder,  # integers only
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
    "cast": lambda x: x,
    "clip": lambda x, low, high: x.clamp(low, high),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "elu": lambda x, alpha: F.elu(x, alpha),
}


def _without_shape(function: Kernel) -> Kernel:
    return lambda shape, *inputs, **attrs: function(*inputs, **attrs)


def _slice(shape: Dims, x: Tensor, axis: int, start: int, step: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, start + shape[axis] * step, step),)]


def _pad(shape: Dims, x: Tensor, fill: Tensor, before: tuple[int, ...]) -> Tensor:
    result = fill.expand(shape).clone()
    result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return result


def _reduce(shape: Dims, x: Tensor, kind: str, axes: tuple[int, ...], keep: bool) -> Tensor:
    for axis in reversed(axes) if kind == "prod" else ():
        x = x.prod(axis, keepdim=True)
    if kind != "prod":
        x = getattr(torch, {"max": "amax", "min": "amin"}.get(kind, kind))(x, axes)
    return x.reshape(shape)


def _topk(shape: Dims, x: Tensor, mask: Tensor | None = None, *, axis: int, largest: bool, **_: Any) -> Tensor:
    ranking = x.argsort(dim=axis, descending=largest, stable=True)
    return (ranking if mask is None else ranking[mask[ranking]]).narrow(axis, 0, shape[axis])


def _gather(shape: Dims, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """An index out of range gives any entry, so that a caller can read first and mask afterwards."""
    if x.shape[axis] == 0:
        return x.new_zeros(shape)
    return x.index_select(axis, index.flatten().clamp(0, x.shape[axis] - 1)).reshape(shape)


def _scatter(shape: Dims, x: Tensor, index: Tensor, updates: Tensor, axis: int, kind: str) -> Tensor:
    if kind == "set":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, {"max": "amax", "min": "amin"}.get(kind, kind))


def _polynomial(shape: Dims, *atoms: Tensor, terms: tuple[tuple[int, tuple[int, ...]], ...]) -> Tensor:
    total = 0
    for product, factors in terms:
        for factor in factors:
            product *= int(atoms[factor])
        total += product
    return torch.tensor(total)


def greedy_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None = None, *, threshold: float) -> Tensor:
    """torchvision's NMS on each group by itself, best score first."""
    from torchvision.ops import nms

    if boxes.dtype != torch.float64:
        boxes = boxes.float()
    if groups is not None and 0 < len(boxes) <= SHIFTED_BOXES:
        boxes = boxes + groups.to(boxes)[:, None] * (boxes.nan_to_num(0, 0, 0).max() + 1)
    kept = torch.zeros(len(scores), dtype=torch.bool)
    ranking = scores.argsort(descending=True, stable=True)
    boxes, falling = boxes[ranking], -torch.arange(len(scores), dtype=boxes.dtype)
    groups = torch.zeros_like(scores) if groups is None else groups[ranking]
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[nms(boxes[members], falling[members], threshold)]] = True
    return ranking[kept]


def _conv(shape: Dims, x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    window = a["stride"], a["padding"], a["dilation"], a["transposed"], a["output_padding"]
    return torch.convolution(x, weight, bias, *window, a["groups"])


def _pool(shape: Dims, x: Tensor, kind: str, **a: Any) -> Tensor:
    pool: Kernel = getattr(F, f"{kind}_pool{x.dim() - 2}d")
    window = a["kernel"], a["stride"], a["padding"]
    if kind == "max":
        return pool(x, *window, a["dilation"], a["ceil_mode"])
    return pool(x, *window, a["ceil_mode"], a["count_padding"])


def _roi_align(
    shape: Dims, x: Tensor, boxes: Tensor, images: Tensor, scale: float, ratio: int, aligned: bool
) -> Tensor:
    rois = torch.cat([images[:, None].to(boxes.dtype), boxes], 1)
    pooled: Tensor = torch.ops.torchvision.roi_align(x, rois, scale, *shape[2:], ratio, aligned)
    return pooled


KERNELS: dict[str, Kernel] = {
    **{name: _without_shape(function) for name, function in POINTWISE.items()},
    "expand": lambda shape, x: x.expand(shape),
    "reshape": lambda shape, x: x.reshape(shape),
    "permute": lambda shape, x, axes: x.permute(axes),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda shape, *pieces, axis: torch.cat(pieces, axis),
    "iota": lambda shape: torch.arange(shape[0]),
    "gather": _gather,
    "gather_elements": lambda shape, x, index, axis: x.gather(axis, index),
    "scatter": _scatter,
    "reduce": _reduce,
    "argmax": lambda shape, x, axis, largest: (x.argmax if largest else x.argmin)(axis, keepdim=True),
    "softmax": lambda shape, x, axis, log: x.log_softmax(axis) if log else x.softmax(axis),
    "cumsum": lambda shape, x, axis: x.cumsum(axis),
    "topk": _topk,
    "matmul": lambda shape, a, b: a @ b,
    "conv": _conv,
    "pool": _pool,
    "grid_sample": lambda shape, x, grid, **a: torch.grid_sampler(x, grid, *a.values()),
    "roi_align": _roi_align,
    "layer": lambda shape, *inputs, call, **_: call(*inputs),
    "count": lambda shape, mask, name=None: mask.sum(),
    "nonzero": lambda shape, mask: mask.nonzero()[: shape[0], 0],
    "rank": lambda shape, mask, positions: (mask.cumsum(0) - 1).clamp(min=0)[positions],
    "nms": lambda shape, *inputs, threshold: greedy_nms(*inputs, threshold=threshold)[: shape[0]],
    "nms_count": lambda shape, *inputs, threshold: torch.tensor(len(greedy_nms(*inputs, threshold=threshold))),
    "polynomial": _polynomial,
    "size": lambda shape, x: x.clamp(min=0),
    "select": lambda shape, condition, a, b: a if condition else b,
}
