"""`Resize` and `Upsample`, by gathers along one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx.parser
import onnxruntime
import torch

from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.lowering import linear, resizing
from stillgraph.exporters.lowering.common import Decline, as_extent, axis_of
from stillgraph.exporters.lowering.extremes import require_finite
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.graph import Node, Size, as_size, constant

_NEAR_TIE = """<ir_version: 8, opset_import: ["": 18]>
g (float[18] x) => (float[21] y) { size = Constant<value = int64[1] {21}>() y = Resize(x, , , size) }"""

_floor, _ceil = (functools.partial(ops.pointwise, op) for op in (prims.FLOOR, prims.CEIL))


def _real(size: Size) -> Node:
    return ops.cast(sizes.node(size), torch.float32)


def _scaled(size: Size, scale: Node) -> Size:
    if scale.is_constant and float(scale.value).is_integer():
        return sizes.mul(size, int(scale.value))
    made = as_size(ops.cast(ops.mul(_real(size), scale), torch.int64))
    return as_extent(sizes.minimum(made, int(sizes.high(size) * float(scale.value)) + 1) if scale.is_constant else made)


def _targets(step: Operation) -> dict[int, tuple[Size, Node]]:
    """For each axis, its new size and its scale."""
    x, is_old = step[0], step.op == "Upsample" or step.version < 11
    axes = [axis_of(axis, x.rank) for axis in step.attr("axes") or range(x.rank)]
    if not is_old and (asked := step.sizes(3)):
        made = dict(zip(axes, map(as_extent, asked), strict=True))
        ratios = {axis: ops.div(_real(n), _real(x.shape[axis])) for axis, n in made.items()}
        if (policy := step.attr("keep_aspect_ratio_policy", "stretch")) == "stretch":
            return {axis: (made[axis], ratio) for axis, ratio in ratios.items() if made[axis] != x.shape[axis]}
        ratio = functools.reduce(ops.minimum if policy == "not_larger" else ops.maximum, ratios.values())
        rounded = {axis: ops.cast(ops.add(ops.mul(ratio, _real(x.shape[axis])), 0.5), torch.int64) for axis in axes}
        most = {axis: sizes.high(n) if policy == "not_larger" else UNBOUNDED for axis, n in made.items()}
        return {axis: (as_extent(sizes.minimum(as_size(n), most[axis])), ratio) for axis, n in rounded.items()}
    given = constant(torch.tensor(step.attr("scales"))) if step.attr("scales") else step[1 if is_old else 2]
    scales = {axis: ops.pick(step.reader.folded(given), 0, at) for at, axis in enumerate(axes)}
    for axis in (0, 1) if x.rank > 3 and not given.is_constant else ():  # else each would be a size of its own
        if axis in scales and not scales[axis].is_constant:
            require(ops.eq(scales.pop(axis), 1), "this resizes the batch or the channels by a computed scale", "range")
    changing = {axis: scale for axis, scale in scales.items() if not scale.is_constant or scale.value != 1}
    return {axis: (_scaled(x.shape[axis], scale), scale) for axis, scale in changing.items()}


def _sources(mode: str, given: Size, made: Size, scale: Node) -> Node:
    pixels = ops.cast(ops.iota(made), torch.float32)
    if mode == "asymmetric":
        return ops.div(pixels, scale)
    if mode == "align_corners":
        return ops.div(ops.mul(pixels, _real(sizes.sub(given, 1))), _real(sizes.maximum(sizes.sub(made, 1), 1)))
    if mode == "half_pixel_symmetric":  # onnxruntime adds these terms in float64
        offset = ops.mul(ops.mul(_real(given), 0.5), ops.sub(1, ops.div(_real(made), ops.mul(scale, _real(given)))))
        wide = ops.div(ops.cast(ops.add(pixels, 0.5), torch.float64), ops.cast(scale, torch.float64))
        return ops.cast(ops.sub(ops.add(ops.cast(offset, torch.float64), wide), 0.5), torch.float32)
    centres = ops.div(ops.add(pixels, 0.5), scale)
    if mode == "tf_half_pixel_for_nn":
        return centres
    source = ops.sub(centres, 0.5)
    return ops.where(sizes.less(1, made), source, 0) if mode == "pytorch_half_pixel" else source


def _taken(x: Node, axis: int, places: Node) -> Node:
    last = sizes.node(sizes.sub(x.shape[axis], 1))
    return ops.gather(x, ops.minimum(ops.maximum(ops.cast(places, torch.int64), 0), last), axis)


def _nearest(rounding: str | None, source: Node, scale: Node) -> Node:
    if rounding is None:
        return ops.where(ops.lt(scale, 1), _ceil(source), _floor(source))
    if rounding in ("floor", "ceil"):
        return _ceil(source) if rounding == "ceil" else _floor(source)
    past_half = ops.sub(ops.sub(source, _floor(source)), 0.5)
    goes_up = (
        ops.lt(_tie_margin(), past_half) if rounding == "round_prefer_floor" else ops.le(-_tie_margin(), past_half)
    )
    return ops.add(_floor(source), ops.cast(goes_up, source.dtype))


@functools.cache
def _tie_margin() -> float:
    """How near to a half counts as a tie in the installed onnxruntime. Row 10 of these is 1e-6 past one."""
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(_NEAR_TIE).SerializeToString())
    (taken,) = session.run(None, {"x": np.arange(18, dtype=np.float32)})
    return 1e-6 if taken[10] == 8 else 0.0


def _blended(step: Operation, x: Node, axis: int, source: Node) -> Node:
    base, is_cubic, weights = _floor(source), step.attr("mode") == "cubic", {}
    for offset in (-1, 0, 1, 2) if is_cubic else (0, 1):
        place = ops.add(base, offset)
        distance = ops.pointwise(prims.ABS, ops.sub(place, source))
        weight = (
            resizing.cubic_weight(distance, offset in (0, 1), step.attr("cubic_coeff_a"))
            if is_cubic
            else ops.sub(1, distance)
        )
        is_inside = ops.both(ops.le(0, place), ops.lt(place, _real(x.shape[axis])))
        weights[place] = ops.where(is_inside, weight, 0) if step.attr("exclude_outside") else weight
    total = functools.reduce(ops.add, weights.values()) if step.attr("exclude_outside") else 1
    shares = {place: ops.cast(ops.div(weight, total), x.dtype) for place, weight in weights.items()}
    terms = (ops.mul(_taken(x, axis, place), ops.along(share, axis, x.rank)) for place, share in shares.items())
    return functools.reduce(ops.add, terms)


def _filtered(step: Operation, x: Node, axis: int, source: Node, scale: Node) -> Node:
    """Antialiasing widens the kernel by the step. Without `exclude_outside`, the ends stand for what lies past them."""
    is_cubic, given, shrink = step.attr("mode") == "cubic", x.shape[axis], ops.minimum(scale, 1)
    reach = 0 if step.attr("exclude_outside") else 2 * sizes.high(given) + 2
    if scale.is_constant:
        reach = min(reach, math.ceil(2 / float(shrink.value)) + 1)
    places = ops.sub(ops.iota(sizes.add(given, 2 * reach)), reach)
    gaps = ops.sub(ops.unsqueeze(ops.cast(places, source.dtype), 1), source)
    distance = ops.pointwise(prims.ABS, ops.mul(gaps, shrink))
    if is_cubic:
        near, far = (resizing.cubic_weight(distance, is_near, step.attr("cubic_coeff_a")) for is_near in (True, False))
        weights = ops.where(ops.lt(distance, 1), near, ops.where(ops.lt(distance, 2), far, 0))
    else:
        weights = ops.pointwise(prims.RELU, ops.sub(1, distance))
    weights = ops.div(weights, ops.reduce(weights, "sum", [0]))
    read = ops.minimum(ops.maximum(places, 0), sizes.node(sizes.sub(given, 1)))
    folded = linear.product(ops.cast(ops.eq(ops.unsqueeze(ops.iota(given), 1), read), weights.dtype), weights)
    require_finite(x, "a value that is resized with antialiasing")
    return ops.move_axis(
        linear.product(ops.move_axis(x, axis, x.rank - 1), ops.cast(folded, x.dtype)), x.rank - 1, axis
    )


def _regions(step: Operation) -> dict[int, tuple[Node, Node]]:
    """For `tf_crop_and_resize`, the ends of each axis, as shares of it."""
    axes = [axis_of(axis, step[0].rank) for axis in step.attr("axes") or range(step[0].rank)]
    ends = ops.cast(step.reader.folded(step[1]), torch.float32)
    return {axis: (ops.pick(ends, 0, at), ops.pick(ends, 0, at + len(axes))) for at, axis in enumerate(axes)}


def _in_region(given: Size, made: Size, start: Node, end: Node) -> Node:
    pixels, last = ops.cast(ops.iota(made), torch.float32), _real(sizes.sub(given, 1))
    spread = ops.div(ops.mul(ops.mul(pixels, ops.sub(end, start)), last), _real(sizes.maximum(sizes.sub(made, 1), 1)))
    middle = ops.mul(ops.mul(ops.add(start, end), 0.5), last)
    return ops.where(sizes.less(1, made), ops.add(ops.mul(start, last), spread), middle)


def _can_stay(step: Operation, shape: Sequence[Size]) -> bool:
    """Two old forms have no equal in later opsets."""
    if not all(isinstance(size, int) for size in (*step[0].shape, *shape)) or step.reader.is_batched:
        return False
    shrinks = any(map(sizes.at_most, (sizes.add(size, 1) for size in shape), step[0].shape))
    is_old = step.attr("nearest_mode") is None and step.attr("mode") == "nearest" and shrinks
    return not is_old and step.attr("coordinate_transformation_mode") != "tf_half_pixel_for_nn"


@reads("Resize Upsample")
def resize(step: Operation) -> Node:
    """Runtimes copy an axis whose scale is 1, and all of a tensor whose shape stays."""
    x, mode = step[0], step.attr("coordinate_transformation_mode", "asymmetric")
    is_nearest, regions = step.attr("mode") == "nearest", _regions(step) if mode == "tf_crop_and_resize" else {}
    targets = _targets(step)
    shape = [targets[axis][0] if axis in targets else size for axis, size in enumerate(x.shape)]
    if tuple(shape) == x.shape:
        return x
    if _can_stay(step, shape) or not (is_nearest or x.is_float):
        raise Decline
    is_same = functools.reduce(ops.both, map(sizes.equal, x.shape, shape))
    for axis, (made, scale) in sorted(targets.items(), reverse=True):
        given, pixels = x.shape[axis], ops.cast(ops.iota(made), torch.float32)
        require(sizes.less(0, sizes.minimum(given, made)), "a resize from or to no pixels")
        source = _in_region(given, made, *regions[axis]) if axis in regions else _sources(mode, given, made, scale)
        source = ops.where(ops.either(is_same, ops.eq(scale, 1)), pixels, source)
        if is_nearest:
            x = _taken(x, axis, _nearest(step.attr("nearest_mode"), source, scale))
        else:
            x = _filtered(step, x, axis, source, scale) if step.attr("antialias") else _blended(step, x, axis, source)
        if axis in regions:
            is_outside = ops.either(ops.lt(source, 0), ops.lt(_real(sizes.sub(given, 1)), source))
            x = ops.where(ops.along(is_outside, axis, x.rank), step.attr("extrapolation_value"), x)
    return x
