"""Operators whose result has as many entries as the data decides."""

from __future__ import annotations

import re

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading import idioms
from stillgraph.exporters.from_onnx.reading.extremes import require_no_nan
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.from_onnx.rules.shapes import column
from stillgraph.exporters.lowering import indexing, ordering
from stillgraph.exporters.lowering.common import with_size
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size, at, current


@reads("NonZero")
def nonzero(step: Operation) -> Node:
    """The copies of an unrolled loop differ in the number that ends their name, and are one site."""
    mask, line = ops.cast(step[0] if step[0].shape else ops.flatten(step[0]), torch.bool), current().line
    with at(step.reader.first_copies.setdefault((re.sub(r"_\d+$", "", line.node), mask.shape, mask.op), line)):
        coordinates = indexing.nonzero_numpy(mask)
    step.reader.masks[tuple(coordinates)] = mask
    return ops.stack(coordinates, 0)


@reads("Compress")
def compress(step: Operation) -> Node:
    x, axis = (ops.flatten(step[0]), 0) if step.attr("axis") is None else (step[0], step.axis())
    mask = ops.narrow(step[1], 0, 0, sizes.minimum(step[1].shape[0], x.shape[axis]))
    return ops.gather(x, ops.nonzero(mask), axis)


@reads("TopK")
def topk(step: Operation) -> list[Value]:
    """Of equal entries, ONNX takes the earlier first."""
    x, axis, (k,) = step[0], step.axis(), step.sizes(1, "k") or []
    require(ops.both(sizes.less_equal(0, k), sizes.less_equal(k, x.shape[axis])), "k is out of range in TopK")
    k = k if isinstance(k, int) else sizes.minimum(sizes.maximum(k, 0), x.shape[axis])
    places = ops.topk(x, k, axis, bool(step.attr("largest", 1)), stable=True)
    values = ops.gather_elements(x, places, axis)
    require_no_nan(values if step.attr("largest", 1) else x)  # to us it is the largest
    return [values, places]


@reads("Unique")
def unique(step: Operation) -> list[Value]:
    x, axis = (ops.flatten(step[0]), 0) if step.attr("axis") is None else (step[0], step.axis())
    require_no_nan(x)
    values, inverse, counts = ordering.unique(x, True, True, True, axis)
    places = ops.iota(x.shape[axis])
    first = ops.scatter(ops.expand(sizes.node(x.shape[axis]), counts.shape), inverse, places, 0, "min")
    if not step.attr("sorted"):
        order = ops.topk(first, first.shape[0], 0, largest=False)
        values, first, counts = (
            ops.gather(values, order, axis),
            ops.gather(first, order, 0),
            ops.gather(counts, order, 0),
        )
        inverse = ops.gather(ops.scatter(order, order, ops.iota(order.shape[0]), 0), inverse, 0)
    return [values, first, inverse, counts]


def _corners(boxes: Node, has_centres: bool) -> Node:
    """ONNX takes any two opposite corners."""
    first, second = ops.narrow(boxes, 1, 0, 2), ops.narrow(boxes, 1, 2, 2)
    if has_centres:
        half = ops.mul(ops.maximum(second, 0), 0.5)
        return ops.concat([ops.sub(first, half), ops.add(first, half)], 1)
    return ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 1)


def _survivors(
    boxes: Node, scores: Node, groups: Node | None, least: Node | None, threshold: float | Node, most: Size
) -> Node:
    passed = ops.nonzero(ops.lt(least, scores)) if least else ops.iota(scores.shape[0])
    kept = ops.nms(
        ops.gather(boxes, passed, 0), ops.gather(scores, passed, 0), groups and ops.gather(groups, passed, 0), threshold
    )
    best = ops.gather(passed, ops.narrow(kept, 0, 0, sizes.minimum(kept.shape[0], most)), 0)
    if not least:  # a NaN would be our first survivor
        require_no_nan(ops.gather(scores, best, 0))
    return best


@reads("NonMaxSuppression")
def suppress(step: Operation) -> Node:
    """Rows of an image, a class and a box, in the order of images, then of classes, then of scores."""
    boxes, scores, overlap = step[0], step[1], step.scalar(3)
    overlap = overlap and step.reader.folded(overlap)
    images, classes = scores.shape[:2]
    if not (isinstance(images, int) and isinstance(classes, int)):
        raise Unsupported("The number of images or of classes of this NMS depends on the data.")
    threshold: float | Node = 0.0 if overlap is None else float(overlap.value) if overlap.is_constant else overlap
    if isinstance(threshold, Node):
        require(ops.both(ops.le(0, threshold), ops.le(threshold, 1)), "the threshold of overlap is not from 0 to 1")
    scores = with_size(scores, 2, boxes.shape[1], "NMS gets different numbers of boxes and scores")
    most = sizes.maximum((step.sizes(2) or [0])[0], 0)
    rows = [ops.full((0, 3), 0, torch.int64)]
    for image in range(images):
        own, has_centres = column(boxes, 0, image), bool(step.attr("center_point_box"))
        own, groups = (not has_centres and idioms.boxes_and_classes(own)) or (own, None)
        corners = _corners(own, has_centres)
        for kind in range(classes):
            kept = _survivors(
                corners, column(column(scores, 0, image), 0, kind), groups, step.scalar(4), threshold, most
            )
            rows.append(ops.stack([*(ops.full(kept.shape, n, torch.int64) for n in (image, kind)), kept], 1))
    return ops.concat(rows, 0)
