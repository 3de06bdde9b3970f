"""`Resize` and `Upsample`, by gathers along one axis after another."""

from __future__ import annotations

import functools

import numpy as np
import onnx.parser
import onnxruntime
import torch

from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.lowering import resizing
from stillgraph.exporters.lowering.common import Decline, as_extent, axis_of
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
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
        ratios = {axis: ops.div(_real(n), _real(x.shape[axis])) for axis, n in made.items() if n != x.shape[axis]}
        return {axis: (made[axis], ratio) for axis, ratio in ratios.items()}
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
    centres = ops.div(ops.add(pixels, 0.5), scale)
    if mode == "tf_half_pixel_for_nn":
        return ops.where(ops.eq(scale, 1), pixels, centres)
    source = ops.sub(centres, 0.5)
    if mode == "half_pixel_symmetric":
        lost = ops.sub(1, ops.div(_real(made), ops.mul(scale, _real(given))))
        return ops.add(source, ops.mul(ops.mul(_real(given), 0.5), lost))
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


@reads("Resize Upsample")
def resize(step: Operation) -> Node:
    x, mode = step[0], step.attr("coordinate_transformation_mode", "asymmetric")
    is_nearest, is_stretched = (
        step.attr("mode") == "nearest",
        step.attr("keep_aspect_ratio_policy", "stretch") == "stretch",
    )
    if step.attr("antialias") or mode == "tf_crop_and_resize" or not is_stretched or not (is_nearest or x.is_float):
        raise Decline
    targets = _targets(step)
    shape = [targets[axis][0] if axis in targets else size for axis, size in enumerate(x.shape)]
    if tuple(shape) == x.shape:
        return x
    if all(isinstance(size, int) for size in (*x.shape, *shape)) and not step.reader.is_batched:
        raise Decline
    is_same = functools.reduce(ops.both, map(sizes.equal, x.shape, shape))  # then runtimes copy, whatever the scales
    for axis, (made, scale) in sorted(targets.items(), reverse=True):
        require(sizes.less(0, sizes.minimum(x.shape[axis], made)), "a resize from or to no pixels")
        source = ops.where(is_same, ops.cast(ops.iota(made), torch.float32), _sources(mode, x.shape[axis], made, scale))
        x = (
            _taken(x, axis, _nearest(step.attr("nearest_mode"), source, scale))
            if is_nearest
            else _blended(step, x, axis, source)
        )
    return x
