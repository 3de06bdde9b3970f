"""Pools each box once, and not once for every level of a feature pyramid.

Before: `where(on_level_1, roi_align(level_1, boxes), where(on_level_0, roi_align(level_0, boxes), 0))`
After:  `roi_align(all levels side by side, boxes scaled and moved to their level)`

This needs boxes that are proven to lie inside the image. Even so `roi_align` widens a box to one
pixel, which at the far edge puts samples past the map, where they count as zero. All samples of such
a box read the edge's value, so repeating the edge and weighting each bin is exact.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.analysis.ranges import column_ranges
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, transform, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_MARGIN = 3  # repeated rows and columns past each level


@graph_pass(requires=Stage.WITHOUT_NMS)
def merge_pyramids(program: Program, context: Context) -> Program:
    used_by = users(program.roots)
    ends = [node for node in used_by if _levels(node) and not any(map(_levels, used_by[node]))]
    new: dict[Node, Node] = {}
    for end in ends:
        new = transform([end], given=new)
        if levels := _levels(new[end]):
            with at(end.line):
                new[end] = _merged(levels)
    return program.mapped(transform(program.roots, given=new))


def _levels(node: Node) -> list[tuple[Node, Node]]:
    """The masks and poolings of a whole chain, the one that wins first; none if it cannot be merged."""
    levels = []
    while node.op is prims.WHERE and node.inputs[1].op is prims.ROI_ALIGN and node.inputs[0].shape[1:] == (1, 1, 1):
        levels.append((node.inputs[0], node.inputs[1]))
        node = node.inputs[2]
    starts_at_zero = node.op is prims.EXPAND and node.inputs[0].is_constant and not node.inputs[0].value.any()
    if len(levels) < 2 or not starts_at_zero:
        return []
    kinds = {(pool.inputs[1:], pool.inputs[0].shape[:2], pool.attrs["ratio"], pool.shape) for _, pool in levels}
    return levels if len(kinds) == 1 and all(_stays_inside(pool) for _, pool in levels) else []


def _stays_inside(pool: Node) -> bool:
    ranges = column_ranges(pool.inputs[1])
    if ranges is None or pool.attrs["aligned"] or not pool.attrs["ratio"]:
        return False
    height, width = pool.inputs[0].dims[2:]
    return bool((ranges[0] >= 0).all() and (ranges[1] * pool.attrs["scale"] <= torch.tensor([width, height] * 2)).all())


def _with_margin(features: Node, height: int) -> Node:
    for axis in (2, 3):
        edge = ops.narrow(features, axis, features.dims[axis] - 1, 1)
        features = ops.concat([features, *[edge] * _MARGIN], axis)
    return ops.pad(features, [0] * 4, ops.replaced(features.shape, 2, height), 0)


def _merged(levels: list[tuple[Node, Node]]) -> Node:
    first = levels[0][1]
    _, boxes, images = first.inputs
    height = max(pool.inputs[0].dims[2] for _, pool in levels) + _MARGIN
    maps = [_with_margin(pool.inputs[0], height) for _, pool in levels]
    starts = [sum(earlier.dims[3] for earlier in maps[:place]) for place in range(len(maps))]

    def by_level(values: list[float]) -> Node:
        """[boxes, 1]: each box's level's value, or 0 for a box on none."""
        chosen = ops.full((), 0, boxes.dtype)
        for (mask, _), value in reversed(list(zip(levels, values, strict=True))):
            chosen = ops.where(ops.reshape(mask, (mask.shape[0], 1)), value, chosen)
        return chosen

    scaled = ops.mul(boxes, by_level([pool.attrs["scale"] for _, pool in levels]))
    is_x = ops.cast(ops.eq(ops.mod(ops.iota(4), 2), 0), boxes.dtype)
    moved = ops.add(scaled, ops.mul(by_level(list(map(float, starts))), is_x))
    ratio = first.attrs["ratio"]
    pooled = ops.roi_align(ops.concat(maps, 3), moved, images, first.shape[2:], 1.0, ratio, aligned=False)

    def share_inside(axis: int, column: int) -> Node:
        """For each bin along an axis, the share of its samples that lie on the map."""
        start, end = (ops.narrow(scaled, 1, place, 1) for place in (column, column + 2))
        bins = int(first.shape[axis])  # type: ignore[arg-type]
        steps = ops.div(ops.add(ops.cast(ops.iota(bins * ratio), boxes.dtype), 0.5), bins * ratio)
        samples = ops.add(start, ops.mul(ops.maximum(ops.sub(end, start), 1), steps))
        inside = ops.cast(ops.le(samples, by_level([pool.inputs[0].dims[axis] for _, pool in levels])), boxes.dtype)
        return ops.reduce(ops.reshape(inside, (boxes.shape[0], 1, bins, ratio)), "mean", [3])

    weights = ops.mul(ops.unsqueeze(share_inside(2, 1), 3), ops.unsqueeze(share_inside(3, 0), 2))
    return ops.mul(pooled, weights)
