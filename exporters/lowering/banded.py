"""Resizing with a filter whose width depends on the sizes, as products with the bands of its sparse matrix."""

from __future__ import annotations

from collections.abc import Callable

import torch

from stillgraph._runtime.images import ImageSpec
from stillgraph.exporters.lowering import arithmetic
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.analysis.size_ranges import range_of
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size

_BAND = 16  # new pixels


def _longest_window(given: Size, made: Size, radius: int) -> int:
    """The most old pixels that one band reads."""
    reach = sizes.floor_div(sizes.mul(sizes.maximum(given, made), _BAND + 2 * radius), made)
    window = sizes.minimum(given, sizes.add(reach, 4))
    return max(((isinstance(window, Node) and range_of(window)) or (0, sizes.high(window)))[1], 1)


class Bands:
    """The old pixels that each band of new ones reads, for a resize of one axis from `given` pixels to `made`.

    `old` and `new` are their places, as [bands, new pixels, old pixels] once broadcast.
    """

    def __init__(self, given: Size, made: Size, places: Node, radius: int | None) -> None:
        """Gives the new pixels at `places`. A filter reaches `radius` of the larger pixels; with None, all."""
        self._given, self._count = given, places.dims[0]
        bands = -(-self._count // _BAND)
        window = max(sizes.high(given), 1) if radius is None else _longest_window(given, made, radius)
        self.new = new = ops.reshape(ops.pad(places, [0], [bands * _BAND], -1), (bands, _BAND, 1))
        old_size, new_size = sizes.node(given), sizes.node(sizes.maximum(made, 1))
        reach = sizes.node(sizes.mul(sizes.maximum(given, made), radius or 0))
        first = ops.sub(ops.mul(ops.narrow(new, 1, 0, 1), 0 if radius is None else old_size), reach)
        self.old = ops.add(ops.div(ops.maximum(first, 0), new_size), ops.iota(window))
        self._is_real = ops.both(ops.lt(self.old, old_size), ops.both(ops.le(0, new), ops.lt(new, new_size)))

    def weights(self, weigh: Callable[[Node, Node], Node]) -> Node:
        """`weigh` gets the places of old and new pixels. Each new pixel's weights add up to 1, or to 0 outside."""
        weights = ops.where(self._is_real, weigh(self.old, self.new), 0)
        total = ops.reduce(weights, "sum", [2], keep=True)
        return ops.div(weights, ops.where(ops.eq(total, 0), 1, total))

    def applied(self, weights: Node, x: Node) -> Node:
        """To the last axis but one."""
        read = ops.minimum(ops.squeeze(self.old, 1), sizes.node(sizes.maximum(sizes.sub(self._given, 1), 0)))
        result = ops.matmul(weights, ops.cast(ops.gather(x, read, x.rank - 2), weights.dtype))
        result = ops.reshape(result, (*x.shape[:-2], self.new.dims[0] * _BAND, x.shape[-1]))
        return ops.narrow(result, x.rank - 2, 0, self._count)


def filtered(x: Node, given: Size, made: Size, places: Node, radius: int, weigh: Callable[[Node, Node], Node]) -> Node:
    bands = Bands(given, made, places, radius)
    return bands.applied(bands.weights(weigh), x)


def _fitted_sizes(photo: Node, spec: ImageSpec) -> list[Size]:
    """In the arithmetic of `fit_photo`."""
    given, room = list(map(sizes.node, photo.shape[:2])), (spec.height, spec.width)
    if spec.fit != "letterbox":
        return list(room)
    real = [ops.cast(sizes.node(sizes.maximum(size, 1)), torch.float64) for size in given]
    factor = arithmetic.apply("min", *(ops.div(float(most), size) for most, size in zip(room, real, strict=True)))
    rounded = (ops.cast(ops.pointwise(prims.ROUND, ops.mul(size, factor)), torch.int64) for size in real)
    return [sizes.minimum(sizes.maximum(size, 1), most) for size, most in zip(rounded, room, strict=True)]


def placement(photo: Node, spec: ImageSpec) -> Node:
    """The photo's left, top, width and height in the fitted image."""
    rows, columns = _fitted_sizes(photo, spec)
    left, top = (sizes.floor_div(sizes.sub(*pair), 2) for pair in ((spec.width, columns), (spec.height, rows)))
    return ops.stack(list(map(sizes.node, (left, top, columns, rows))), 0)


def fitted_photo(photo: Node, spec: ImageSpec) -> Node:
    """`fit_photo`, from uint8 [height, width, 3] to [3, height, width]."""
    require(sizes.less(0, sizes.mul(*photo.shape[:2])), "the photo has no pixels")
    x = photo
    for given, made, room in zip(photo.shape[:2], _fitted_sizes(photo, spec), (spec.height, spec.width), strict=True):

        def triangle(old: Node, new: Node, given: Size = given, made: Size = made) -> Node:
            """In whole numbers, which float32 would round at these sizes."""
            centres = (ops.mul(ops.add(ops.mul(at, 2), 1), sizes.node(n)) for at, n in ((old, made), (new, given)))
            width = sizes.node(sizes.mul(sizes.maximum(given, made), 2))
            return ops.cast(ops.maximum(ops.sub(width, ops.pointwise(prims.ABS, ops.sub(*centres))), 0), torch.float32)

        places = ops.sub(ops.iota(room), sizes.node(sizes.floor_div(sizes.sub(room, made), 2)))
        resized = filtered(ops.reshape(x, (x.shape[0], sizes.mul(*x.shape[1:]))), given, made, places, 1, triangle)
        x = ops.reshape(ops.permute(resized, (1, 0)), (*x.shape[1:], room))
    return ops.div(x, 255)
