"""Finds, in what exporters write, the forms that the passes know. Each gives None where it sees none."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph.exporters.lowering.layers import layer_norm
from stillgraph.rewrites.analysis.ranges import column_ranges
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, remake
from stillgraph.rewrites.ir.primitives.record import Primitive

_MOST_STEPS = 8  # from a filter to the boxes that are pooled


def _is_number(x: Node) -> bool:
    return x.is_constant and not x.shape and x.is_float


def as_clip(x: Node) -> Node | None:
    """Before: `minimum(maximum(x, 0), 320)`. After: `clip(x, 0, 320)`, whose range is known."""
    if x.op is not prims.MINIMUM or x.inputs[0].op is not prims.MAXIMUM:
        return None
    (inner, low), high = x.inputs[0].inputs, x.inputs[1]
    if not (_is_number(low) and _is_number(high) and low.value <= high.value):
        return None
    return ops.pointwise(prims.CLIP, inner, low=float(low.value), high=float(high.value))


def _operands(x: Node | None, op: Primitive) -> Sequence[Node | None]:
    return x.inputs if x and x.op is op else (None, None)


def as_layer_norm(x: Node) -> Node | None:
    """Before opset 17, a layer norm is nine operators. Runtimes fuse those only exactly as exporters write them."""
    scaled, shift = _operands(x, prims.ADD)
    normed, scale = _operands(scaled, prims.MUL)
    centred, spread = _operands(normed, prims.DIV)
    given, eps = _operands(centred, prims.SUB)[0], _operands(_operands(spread, prims.SQRT)[0], prims.ADD)[1]
    if not (given and centred and eps and scale and shift and _is_number(eps) and x.dtype == torch.float32):
        return None
    if not scale.shape == shift.shape == given.shape[-1:] == x.shape[-1:] or not scale.is_static or not scale.shape:
        return None
    mean, variance = (ops.reduce(y, "mean", [given.rank - 1], True) for y in (given, ops.mul(centred, centred)))
    is_norm = centred.inputs[1] is mean and spread is ops.pointwise(prims.SQRT, ops.add(variance, eps))
    return layer_norm(given, scale.shape, scale, shift, float(eps.value)) if is_norm else None


def empty_anyway(condition: Node, nothing: Node, other: Node) -> Node | None:
    """Before: `[] if n == 0 else nms(boxes)`. After: `nms(boxes)`, of which no more is made than is taken."""
    if condition.op is not prims.EQ or condition.inputs[1].bounds != (0, 0) or condition.inputs[0].is_float:
        return None
    is_alike = nothing.shape == (0, *other.shape[1:]) and nothing.dtype == other.dtype and other.rank > 0
    kept = other.shape[0] if is_alike else 0
    if isinstance(kept, int) or kept.op is not prims.NMS_COUNT:
        return None
    each = sizes.exact_quotient(condition.inputs[0], kept.inputs[0].shape[0])
    return other if isinstance(each, int) and each > 0 else None


def boxes_and_classes(shifted: Node) -> tuple[Node, Node] | None:
    """Before: `boxes + classes * (boxes.max() + 1)`. Boxes of two classes cannot overlap then, if none is negative."""
    if shifted.op is not prims.ADD or shifted.inputs[1].op is not prims.RESHAPE or shifted.inputs[1].shape[1:] != (1,):
        return None
    boxes, offsets = shifted.inputs[0], shifted.inputs[1].inputs[0]
    if offsets.op is not prims.MUL or offsets.inputs[1] is not ops.add(ops.reduce(boxes, "max", [0, 1]), 1.0):
        return None
    classes, known = offsets.inputs[0], column_ranges(boxes)
    if classes.op is not prims.CAST or classes.inputs[0].is_float or classes.shape != boxes.shape[:1]:
        return None
    return (boxes, classes.inputs[0]) if known is not None and (known[0] >= 0).all() else None


def _for_all_rows(x: Node, places: Node, steps: int = _MOST_STEPS) -> Node | None:
    """`x` has a row for each of `places`. This has one for each row that they were chosen from."""
    shape = (places.inputs[0].shape[0], *x.shape[1:])
    if x.op is prims.GATHER and x.attrs["axis"] == 0 and x.inputs[1] is places:
        return x.inputs[0] if x.inputs[0].shape == shape else None
    if (value := ops.uniform_value(x)) is not None:
        return ops.expand(value, shape)
    if not steps or not (carriers := x.row_inputs):
        return None
    inputs = [_for_all_rows(y, places, steps - 1) if at in carriers else y for at, y in enumerate(x.inputs)]
    return remake(x, list(filter(None, inputs)), shape) if all(inputs) else None


def pooled_by_level(x: Node, index: Node, updates: Node) -> Node | None:
    """Before: `x[mask] = roi_align(level, boxes[mask])`. After: `where(mask, roi_align(level, boxes), x)`."""
    if updates.op is not prims.ROI_ALIGN or index.op is not prims.EXPAND or index.shape != updates.shape:
        return None
    column = index.inputs[0]
    if column.op is not prims.RESHAPE or column.shape[1:] != (1, 1, 1) or column.inputs[0].op is not prims.NONZERO:
        return None
    places = column.inputs[0]
    (mask,) = places.inputs
    pooled = _for_all_rows(updates, places) if places.shape[0] == ops.count(mask) and updates.attrs["ratio"] else None
    return ops.where(ops.along(mask, 0, x.rank), pooled, x) if pooled and pooled.shape == x.shape else None
