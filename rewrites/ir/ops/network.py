"""Builders of the layers of a network."""

from __future__ import annotations

from typing import Any

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.graph import Node, Shape, Size, make
from stillgraph.rewrites.ir.ops.broadcasting import broadcast_shape, full


def matmul(a: Node, b: Node) -> Node:
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    return full(shape, 0, a.dtype) if a.shape[-1] == 0 else make(prims.MATMUL, [a, b], shape, a.dtype)


def window_size(size: Size, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Size:
    """How many windows fit; none where the input is too short."""
    spare = sizes.add(size, 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1 if ceil_mode else 0))
    fitted = sizes.maximum(sizes.add(sizes.floor_div(spare, stride), 1), 0)
    if ceil_mode:  # the last window may not start in the padding
        return sizes.minimum(fitted, sizes.floor_div(sizes.add(size, padding + stride - 1), stride))
    return fitted


def conv(x: Node, weight: Node, *bias: Node, **attrs: Any) -> Node:
    extents: list[Size] = []
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.dims[2:], strict=True)):
        stride, padding, dilation = (attrs[name][axis] for name in ("stride", "padding", "dilation"))
        if attrs["transposed"]:
            rest = dilation * (kernel - 1) + attrs["output_padding"][axis] + 1 - 2 * padding - stride
            extents.append(sizes.maximum(sizes.add(sizes.mul(size, stride), rest), 0))
        else:
            extents.append(window_size(size, kernel, stride, padding, dilation, False))
    channels = weight.dims[1] * attrs["groups"] if attrs["transposed"] else weight.dims[0]
    return make(prims.CONV, [x, weight, *bias], (x.shape[0], channels, *extents), x.dtype, **attrs)


def pool(x: Node, **attrs: Any) -> Node:
    windows = zip(x.shape[2:], *(attrs[n] for n in ("kernel", "stride", "padding", "dilation")), strict=True)
    extents = [window_size(n, k, s, p, d, attrs["ceil_mode"]) for n, k, s, p, d in windows]
    return make(prims.POOL, [x], (*x.shape[:2], *extents), x.dtype, **attrs)


def farthest_box(features: Node, scale: float, ratio: int, **_: Any) -> float:
    """The largest coordinate that `roi_align` takes. With `ratio` 0, it reads a sample for each pixel of a box."""
    return (1e30 if ratio else max(16 * max(features.dims[2:]), 2048)) / max(abs(scale), 1e-6)


def roi_align(x: Node, boxes: Node, images: Node, bins: Shape, scale: float, ratio: int, aligned: bool) -> Node:
    shape = (boxes.shape[0], x.shape[1], *bins)
    return make(prims.ROI_ALIGN, [x, boxes, images], shape, x.dtype, scale=scale, ratio=ratio, aligned=aligned)
