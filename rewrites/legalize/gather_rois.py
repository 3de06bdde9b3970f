"""Reads the samples of `roi_align` with gathers, for toolchains that lack the operator.

Before: `roi_align(x, boxes)`. After: the four pixels around each sample, weighted, and the mean of each bin.
With an adaptive `sampling_ratio` the number of samples depends on the box, so that node stays.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


class _Neighbour(NamedTuple):
    """The pixel on one side of each sample along an axis, as [boxes, samples]."""

    place: Node
    weight: Node


@graph_pass(requires=Stage.STATIC)
def gather_rois(program: Program, context: Context) -> Program:
    return program.transformed(lambda x: gathered(x) if x.op is prims.ROI_ALIGN and x.attrs["ratio"] else x)


def gathered(node: Node) -> Node:
    """The sizes of the map may depend on the data."""
    (x, _, images), ratio = node.inputs, node.attrs["ratio"]
    batch, channels, height, width = x.shape
    area = sizes.mul(height, width)
    pixels = ops.reshape(ops.permute(x, (0, 2, 3, 1)), (sizes.mul(batch, area), channels))
    (rows, row_is_inside), (columns, column_is_inside) = _neighbours(node, 2), _neighbours(node, 3)
    is_inside = ops.both(ops.unsqueeze(row_is_inside, 2), ops.unsqueeze(column_is_inside, 1))
    first_pixel = ops.mul(ops.along(ops.cast(images, torch.int64), 0, 3), sizes.node(area))

    def weighted(row: _Neighbour, column: _Neighbour) -> Node:
        place = ops.add(ops.unsqueeze(ops.mul(row.place, sizes.node(width)), 2), ops.unsqueeze(column.place, 1))
        weight = ops.mul(ops.unsqueeze(row.weight, 2), ops.unsqueeze(column.weight, 1))
        # As in eager, a sample off the map is the first pixel times 0.
        read = ops.gather(pixels, ops.add(first_pixel, ops.where(is_inside, place, 0)), 0)
        return ops.mul(read, ops.unsqueeze(ops.where(is_inside, weight, 0), 3))

    samples = functools.reduce(ops.add, itertools.starmap(weighted, itertools.product(rows, columns)))
    samples, window = ops.permute(samples, (0, 3, 1, 2)), {"kernel": (ratio, ratio), "stride": (ratio, ratio)}
    return ops.pool(samples, kind="avg", padding=(0, 0), dilation=(1, 1), ceil_mode=False, count_padding=True, **window)


def _neighbours(node: Node, axis: int) -> tuple[tuple[_Neighbour, _Neighbour], Node]:
    """Also whether each sample is on the map. The steps are in the order of torchvision's kernel, to round alike."""
    (x, boxes, _), ratio, aligned = node.inputs, node.attrs["ratio"], node.attrs["aligned"]
    side, last = sizes.node(x.shape[axis]), sizes.node(sizes.sub(x.shape[axis], 1))
    bins, column = node.extents[axis], 3 - axis
    edges = ops.sub(ops.mul(boxes, node.attrs["scale"]), 0.5 * aligned)
    start, end = (ops.narrow(edges, 1, place, 1) for place in (column, column + 2))
    bin_size = ops.div(ops.sub(end, start) if aligned else ops.maximum(ops.sub(end, start), 1), bins)
    steps = torch.arange(bins * ratio)
    in_bin = ops.div(ops.mul(constant((steps % ratio + 0.5).to(x.dtype)), bin_size), ratio)
    position = ops.add(ops.add(start, ops.mul(constant((steps // ratio).to(x.dtype)), bin_size)), in_bin)
    is_inside = ops.both(ops.le(-1, position), ops.le(position, ops.cast(side, x.dtype)))
    position = ops.minimum(ops.maximum(position, 0), ops.cast(last, x.dtype))
    floor = ops.pointwise(prims.FLOOR, position)
    low, share = (
        ops.clamp_index(ops.cast(ops.cast(floor, torch.int32), torch.int64), sizes.high(last)),
        ops.sub(position, floor),
    )
    return (_Neighbour(low, ops.sub(1, share)), _Neighbour(ops.minimum(ops.add(low, 1), last), share)), is_inside
