"""The layers of a network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph.rewrites.ir.primitives.record import Dims, Kernel, Primitive, Trait
from stillgraph.rewrites.ir.primitives.shapes import (
    KnownShape,
    KnownSize,
    agree,
    broadcast,
    expect,
    expect_ranks,
    known_shape,
)
from stillgraph.rewrites.ir.primitives.types import ANY, FLOAT, INT64, NUMBER, OTHER, Types

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node


def _matmul_shape(node: Node) -> KnownShape:
    a, b = map(known_shape, node.inputs)
    expect(min(len(a), len(b)) >= 2 and agree(a[-1:], b[-2:-1]), "the inner sizes differ")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


MATMUL = Primitive(
    "matmul",
    "Matrix product",
    Types((NUMBER, NUMBER), NUMBER),
    _matmul_shape,
    lambda shape, a, b: a @ b,
    traits=Trait.REDUCING,
)


def _windows(node: Node, kernel: Sequence[int]) -> Iterator[KnownSize]:
    a = node.attrs
    expect_ranks(node, len(kernel) + 2)
    for axis, size in enumerate(known_shape(node.inputs[0])[2:]):
        stride, padding, reach = a["stride"][axis], a["padding"][axis], a["dilation"][axis] * (kernel[axis] - 1) + 1
        if size is None:
            yield None
        elif a.get("transposed"):
            yield max((size - 1) * stride - 2 * padding + reach + a["output_padding"][axis], 0)
        elif a.get("ceil_mode"):  # the last window may overhang, but not start in the padding
            yield len(range(0, min(size + 2 * padding - reach + stride, size + padding), stride))
        else:
            yield len(range(0, size + 2 * padding - reach + 1, stride))


def _conv_shape(node: Node) -> KnownShape:
    x, weight, *bias = node.inputs
    taken, made = weight.dims[1] * node.attrs["groups"], weight.dims[0]
    if node.attrs["transposed"]:
        taken, made = made, taken
    expect(agree(known_shape(x)[1:2], (taken,)), "the channels differ from the weight's")
    expect(all(agree(known_shape(vector), (made,)) for vector in bias), "the bias has not one entry a channel")
    return (known_shape(x)[0], made, *_windows(node, weight.dims[2:]))


def _conv(shape: Dims, x: Tensor, weight: Tensor, bias: Tensor | None = None, **a: Any) -> Tensor:
    window = a["stride"], a["padding"], a["dilation"], a["transposed"], a["output_padding"]
    return torch.convolution(x, weight, bias, *window, a["groups"])


CONV = Primitive(
    "conv",
    "Convolution, also transposed",
    Types((NUMBER, NUMBER), NUMBER, optional=NUMBER),
    _conv_shape,
    _conv,
    ("stride", "padding", "dilation", "transposed", "output_padding", "groups"),
    Trait.REDUCING,
)


def _pool(shape: Dims, x: Tensor, kind: str, **a: Any) -> Tensor:
    pool: Kernel = getattr(F, f"{kind}_pool{x.dim() - 2}d")
    window = a["kernel"], a["stride"], a["padding"]
    if kind == "max":
        return pool(x, *window, a["dilation"], a["ceil_mode"])
    return pool(x, *window, a["ceil_mode"], a["count_padding"])


POOL = Primitive(
    "pool",
    "Maximum or mean of each window",
    Types((NUMBER,), NUMBER),
    lambda node: (*known_shape(node.inputs[0])[:2], *_windows(node, node.attrs["kernel"])),
    _pool,
    ("kind", "kernel", "stride", "padding", "dilation", "ceil_mode"),
    Trait.REDUCING,
)


def _grid_sample_shape(node: Node) -> KnownShape:
    expect_ranks(node, 4, 4)
    x, grid = map(known_shape, node.inputs)
    expect(agree((x[0], 2), (grid[0], grid[3])), "the grid has not two coordinates for each image")
    return (*x[:2], *grid[1:3])


GRID_SAMPLE = Primitive(
    "grid_sample",
    "As in torch",
    Types((FLOAT, FLOAT), FLOAT),
    _grid_sample_shape,
    lambda shape, x, grid, mode, padding, align_corners: torch.grid_sampler(x, grid, mode, padding, align_corners),
    ("mode", "padding", "align_corners"),
)


def _roi_align_shape(node: Node) -> KnownShape:
    expect_ranks(node, 4, 2, 1)
    x, boxes, images = map(known_shape, node.inputs)
    expect(agree(boxes, (*images, 4)), "there are not four corners and an image for each box")
    return (boxes[0], x[1], *known_shape(node)[-2:])


def _roi_align(
    shape: Dims, x: Tensor, boxes: Tensor, images: Tensor, scale: float, ratio: int, aligned: bool
) -> Tensor:
    rois = torch.cat([images[:, None].to(boxes.dtype), boxes], 1)
    pooled: Tensor = torch.ops.torchvision.roi_align(x, rois, scale, *shape[2:], ratio, aligned)
    return pooled


ROI_ALIGN = Primitive(
    "roi_align",
    "As in torchvision",
    Types((FLOAT, FLOAT, INT64), FLOAT),
    _roi_align_shape,
    _roi_align,
    ("scale", "ratio", "aligned"),
    rows=lambda node: [1, 2],
)
LAYER = Primitive(
    "layer",
    "A torch function that stays whole, such as a layer norm",
    Types((), ANY, repeated=OTHER),
    known_shape,
    lambda shape, *inputs, call, **_: call(*inputs),
    ("name", "call", "free_axes", "carriers", "reads_positions"),
)
