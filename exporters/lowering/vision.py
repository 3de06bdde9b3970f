"""torchvision's operators."""

from __future__ import annotations

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering.common import Value, checked_index, fixed, plain, widened, with_size
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.analysis.ranges import column_ranges
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant
from stillgraph.rewrites.legalize.gather_rois import gathered

_FIXED_FEATURES = "The feature map's shape must be fixed."


def suppress(boxes: Node, scores: Node, threshold: Value, groups: Node | None = None) -> Node:
    if isinstance(threshold, Node) and threshold.is_constant:
        threshold = threshold.value.item()
    if not isinstance(threshold, (int, float)):
        raise Unsupported("The threshold of this NMS depends on the data.", "Pass it as a plain number.")
    if groups is not None and 0 in boxes.shape:
        return ops.full([0], 0, torch.int64)
    if boxes.rank != 2 or boxes.shape[1] != 4 or scores.rank != 1:
        raise RuntimeError("NMS takes boxes of shape [n, 4] and scores of shape [n]")
    scores = with_size(scores, 0, boxes.shape[0], "NMS gets different numbers of boxes and scores")
    groups = groups and with_size(groups, 0, boxes.shape[0], "NMS gets different numbers of boxes and classes")
    return ops.nms(boxes, scores, groups, float(threshold))


@lowers("torchvision::nms")
def nms(dets: Node, scores: Node, iou_threshold: float) -> Node:
    return suppress(dets, scores, iou_threshold)


def _images_and_boxes(x: Node, rois: Node) -> tuple[Node, Node]:
    numbers, batch = ops.pick(rois, 1, 0), fixed(x.shape[:2])[0]
    images, known = ops.cast(numbers, torch.int64), column_ranges(numbers)
    if known is None or known[0] < 0 or known[1] >= batch:
        checked_index(images, batch, wraps=False)  # eager reads out of bounds, so there is no right answer
    return images, ops.narrow(rois, 1, 1, 4)


def _require_sound_boxes(boxes: Node, farthest: float) -> None:
    known = column_ranges(boxes)
    if known is None or max(float(side.abs().max()) for side in known) >= farthest:
        is_far = ops.le(
            farthest, ops.pointwise(prims.ABS, boxes)
        )  # on NaN eager reads out of bounds, and has no answer
        require(ops.invert(ops.any_of(is_far)), "a box lies far outside the feature map", "range")


@lowers("torchvision::roi_align", limit="Without a `sampling_ratio`, the feature map's shape must be fixed.")
def roi_align(
    x: Node,
    rois: Node,
    spatial_scale: Value,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Node:
    images, boxes = _images_and_boxes(x, rois)
    return pooled_boxes(x, boxes, images, (pooled_height, pooled_width), plain(spatial_scale), sampling_ratio, aligned)


def pooled_boxes(
    x: Node, boxes: Node, images: Node, bins: tuple[int, int], scale: float, sampling_ratio: int, aligned: bool
) -> Node:
    ratio = max(sampling_ratio, 0)
    fixed(x.shape[: 2 if ratio else 4])
    require(sizes.less(0, sizes.product(x.shape[2:])), "the feature map is empty", "range")
    features, boxes = ops.cast(x, widened(x.dtype)), ops.cast(boxes, widened(x.dtype))
    _require_sound_boxes(boxes, ops.farthest_box(features, scale, ratio))
    if aligned and not ratio:
        sides = ops.sub(*(ops.mul(ops.narrow(boxes, 1, first, 2), scale) for first in (2, 0)))
        samples = ops.pointwise(prims.CEIL, ops.div(sides, constant(torch.tensor(bins[::-1], dtype=boxes.dtype))))
        require(ops.invert(ops.any_of(ops.lt(ops.reduce(samples, "prod", [1]), 0))), "a box is inverted along one axis")
    pooled = ops.roi_align(features, boxes, images, bins, scale, ratio, aligned)
    return ops.cast(pooled if x.is_static else gathered(pooled), x.dtype)


def _roi_bins(low: Node, high: Node, bins: int, side: int) -> tuple[Node, Node]:
    """Where each bin of `roi_pool` starts and ends, as [rois, bins]."""
    width = ops.div(ops.maximum(ops.add(ops.sub(high, low), 1), 1), bins)
    steps = ops.cast(ops.iota(bins), low.dtype)
    edges = (
        ops.pointwise(prims.FLOOR, ops.mul(steps, width)),
        ops.pointwise(prims.CEIL, ops.mul(ops.add(steps, 1), width)),
    )
    start, end = (
        ops.cast(ops.pointwise(prims.CLIP, ops.add(edge, low), low=0.0, high=float(side)), torch.int64)
        for edge in edges
    )
    return start, end


def _doubling_maxima(x: Node, axis: int) -> Node:
    """On a new first axis: the maximum over 1, 2, 4, ... entries of `axis` from each place on."""
    side, levels = x.dims[axis], [x]
    for level in range(side.bit_length() - 1):
        ahead = ops.minimum(ops.add(ops.iota(side), 1 << level), side - 1)
        levels.append(ops.maximum(levels[-1], ops.gather(levels[-1], ahead, axis)))
    return ops.stack(levels, 0)


def _covering_runs(start: Node, end: Node, side: int) -> tuple[Node, list[Node]]:
    """Two runs of one length 2^level that together cover start to end."""
    lengths = ops.stack([sizes.node(1 << level) for level in range(side.bit_length())], 0)
    fitting = ops.cast(ops.le(lengths, ops.unsqueeze(ops.sub(end, start), 2)), torch.int64)
    level = ops.maximum(ops.sub(ops.reduce(fitting, "sum", [2]), 1), 0)
    return level, [start, ops.sub(end, ops.gather(lengths, level, 0))]


@lowers("torchvision::roi_pool", limit=_FIXED_FEATURES)
def roi_pool(x: Node, rois: Node, spatial_scale: Value, pooled_height: int, pooled_width: int) -> tuple[Node, Node]:
    """Any rectangle's maximum is that of four lookups in a table of maxima over power-of-two rectangles."""
    images, boxes = _images_and_boxes(x, rois)
    batch, channels, height, width = fixed(x.shape)
    scaled = ops.mul(boxes, plain(spatial_scale))
    corners = ops.mul(
        ops.pointwise(prims.SIGN, scaled), ops.pointwise(prims.FLOOR, ops.add(ops.pointwise(prims.ABS, scaled), 0.5))
    )
    left, top, right, bottom = (ops.narrow(corners, 1, column, 1) for column in range(4))
    rows, columns = _roi_bins(top, bottom, pooled_height, height), _roi_bins(left, right, pooled_width, width)
    lowest = torch.finfo(torch.float32).min  # torchvision starts from it, and so drops NaN and -inf
    table = _doubling_maxima(_doubling_maxima(ops.move_axis(ops.where(ops.lt(lowest, x), x, lowest), 1, 3), 2), 2)
    (tall, tops), (wide, lefts) = _covering_runs(*rows, height), _covering_runs(*columns, width)
    level = ops.add(ops.mul(ops.unsqueeze(tall, 2), table.dims[1]), ops.unsqueeze(wide, 1))
    image = ops.add(ops.mul(level, batch), ops.along(images, 0, 3))
    flat = ops.reshape(table, (sizes.product(table.shape[:-1]), channels))
    best = ops.full((), -torch.inf, x.dtype)
    for y in tops:
        for x0 in lefts:
            place = ops.add(ops.mul(ops.add(ops.mul(image, height), ops.unsqueeze(y, 2)), width), ops.unsqueeze(x0, 1))
            best = ops.maximum(best, ops.gather(flat, place, 0))
    has_pixels = ops.both(ops.unsqueeze(ops.lt(*rows), 2), ops.unsqueeze(ops.lt(*columns), 1))
    return ops.move_axis(ops.where(ops.unsqueeze(has_pixels, 3), best, 0), 3, 1), ops.full([0], 0, torch.int32)
