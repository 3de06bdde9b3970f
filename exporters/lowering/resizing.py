"""`interpolate` and `grid_sample`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.nn import functional as F

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.functions import BoundFunction
from stillgraph.exporters.lowering import arithmetic, banded
from stillgraph.exporters.lowering.common import Decline, as_extent, fixed, widened, with_size
from stillgraph.exporters.lowering.extremes import require_finite, require_no_infinity
from stillgraph.exporters.lowering.foreign import layer
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node, Size, as_size, constant, make, scalar
from stillgraph.rewrites.planning.limits import CHEAP_SLOTS

Scales = Sequence[float | None]

_BILINEAR, _NEAREST = 0, 1  # torch's numbers for the modes of `grid_sample`
_ZEROS, _REFLECTION = 0, 2
_WELL_OUTSIDE, _FARTHEST_REFLECTED = 8.0, 1e4
_WEIGHT_BITS, _MOST_BITS = 15, 22  # of the largest weight for uint8, and of their sum
_LOW_UNIT = 128


def _real(size: Size, dtype: torch.dtype) -> Node:
    return ops.cast(sizes.node(size), dtype)


def _ratio(given: Size, made: Size, scale: float | None, dtype: torch.dtype) -> Node:
    return scalar(1 / scale, dtype) if scale else ops.div(_real(given, dtype), _real(made, dtype))


def _scaled(size: Size, factor: float) -> Size:
    if float(factor).is_integer():
        return sizes.mul(size, int(factor))
    product = arithmetic.apply("floor", ops.mul(_real(size, torch.float64), factor))
    return sizes.minimum(as_size(product), int(sizes.high(size) * factor))


def _nearest(x: Node, axis: int, made: Size, scale: float | None, centred: bool) -> Node:
    given = x.shape[axis]
    pixels = ops.add(ops.cast(ops.iota(made), torch.float32), 0.5 if centred else 0.0)
    source = ops.cast(
        ops.pointwise(prims.FLOOR, ops.mul(pixels, _ratio(given, made, scale, torch.float32))), torch.int64
    )
    source = ops.minimum(source, sizes.node(sizes.sub(given, 1)))
    if not centred and scale and x.rank == 4:  # torch's 2-D kernel ignores the scale at these two sizes
        source = ops.where(sizes.equal(made, sizes.mul(given, 2)), ops.div(ops.iota(made), 2), source)
        source = ops.where(sizes.equal(made, given), ops.iota(made), source)
    return ops.gather(x, source, axis)


def cubic_weight(distance: Node, near: bool, a: float = -0.75) -> Node:
    total = scalar(0, distance.dtype)
    for coefficient in (a + 2, -(a + 3), 0, 1) if near else (a, -5 * a, 8 * a, -4 * a):
        total = ops.add(ops.mul(total, distance), coefficient)
    return total


def _blended(x: Node, axis: int, made: Size, scale: float | None, align_corners: bool, cubic: bool) -> Node:
    given, pixels = x.shape[axis], ops.cast(ops.iota(made), x.dtype)
    if align_corners:
        source = ops.mul(pixels, _ratio(sizes.sub(given, 1), sizes.maximum(sizes.sub(made, 1), 1), None, x.dtype))
    else:
        source = ops.sub(ops.mul(ops.add(pixels, 0.5), _ratio(given, made, scale, x.dtype)), 0.5)
        source = source if cubic else ops.maximum(source, 0)
    is_kept = ops.both(sizes.equal(given, made), scalar(not cubic, torch.bool))  # torch then copies, whatever the scale
    source = ops.where(is_kept, pixels, source)
    base = ops.pointwise(prims.FLOOR, source)
    fraction, terms = ops.sub(source, base), []
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        distance = ops.sub(offset, fraction) if offset > 0 else ops.sub(fraction, offset)
        weight = cubic_weight(distance, offset in (0, 1)) if cubic else ops.sub(1, distance)
        place = ops.add(ops.cast(base, torch.int64), ops.where(is_kept, 0, offset))
        place = ops.minimum(ops.maximum(place, 0), sizes.node(sizes.sub(given, 1)))
        terms.append(ops.mul(ops.gather(x, place, axis), ops.along(weight, axis, x.rank)))
    return functools.reduce(ops.add, terms)


def _weights(
    given: int, made: int, scale: float | None, mode: str, align_corners: bool, antialias: bool, dtype: torch.dtype
) -> torch.Tensor:
    """[given, made]. torch resizes an identity matrix, which gives the weights."""
    resize = getattr(torch.ops.aten, f"_upsample_{mode}2d_aa" if antialias else f"upsample_{mode}2d")
    matrix: torch.Tensor = resize(torch.eye(given, dtype=dtype)[None, None], [given, made], align_corners, None, scale)
    return matrix[0, 0]


def _times(x: Node, axis: int, matrix: Node) -> Node:
    return ops.move_axis(ops.matmul(ops.move_axis(x, axis, x.rank - 1), matrix), x.rank - 1, axis)


def _step(given: Size, made: Size, scale: float | None, align_corners: bool, dtype: torch.dtype) -> Node:
    """Between two new pixels, in old ones."""
    if align_corners:
        step = _ratio(sizes.sub(given, 1), sizes.maximum(sizes.sub(made, 1), 1), None, dtype)
        step = ops.where(sizes.equal(made, 1), 0, step)
    else:
        step = _ratio(given, made, scale, dtype)
    return ops.where(sizes.equal(given, made), 1, step)  # torch leaves such an axis as it is


def _widened_filter(step: Node, mode: str, *places: Node) -> Node:
    """With antialias, the weight of an old pixel for a new one."""
    old, new = (ops.add(ops.cast(place, step.dtype), 0.5) for place in places)
    distance = ops.div(ops.pointwise(prims.ABS, ops.sub(old, ops.mul(new, step))), ops.maximum(step, 1))
    if mode == "bilinear":
        return ops.maximum(ops.sub(1, distance), 0)
    near, far = (cubic_weight(distance, is_near, a=-0.5) for is_near in (True, False))
    return ops.where(ops.lt(distance, 1), near, ops.where(ops.lt(distance, 2), far, 0))


def _nearest_taps(step: Node, mode: str, align_corners: bool, given: Size, old: Node, new: Node) -> Node:
    """Likewise without antialias. A tap beyond the edge reads the last pixel."""
    pixels, is_cubic = ops.cast(new, step.dtype), mode == "bicubic"
    source = ops.mul(pixels, step) if align_corners else ops.sub(ops.mul(ops.add(pixels, 0.5), step), 0.5)
    source = source if is_cubic else ops.maximum(source, 0)
    base, terms = ops.pointwise(prims.FLOOR, source), []
    for offset in (-1, 0, 1, 2) if is_cubic else (0, 1):
        distance = ops.pointwise(prims.ABS, ops.sub(ops.sub(source, base), offset))
        weight = cubic_weight(distance, offset in (0, 1)) if is_cubic else ops.sub(1, distance)
        place = ops.maximum(ops.add(ops.cast(base, torch.int64), offset), 0)
        terms.append(ops.where(ops.eq(ops.minimum(place, sizes.node(sizes.sub(given, 1))), old), weight, 0))
    return functools.reduce(ops.add, terms)


def _antialiased(x: Node, axis: int, made: Size, scale: float | None, mode: str, align_corners: bool) -> Node:
    given = x.shape[axis]
    if isinstance(given, int) and isinstance(made, int):
        return _times(x, axis, constant(_weights(given, made, scale, mode, align_corners, True, x.dtype)))
    weigh = functools.partial(_widened_filter, _step(given, made, scale, align_corners, x.dtype), mode)
    if not align_corners and not scale and sizes.high(made) <= CHEAP_SLOTS and sizes.high(given) < EXACT_IN_FLOAT:
        rows, places = ops.move_axis(x, axis, x.rank - 2), ops.iota(sizes.high(made))
        result = banded.filtered(rows, given, made, places, 1 if mode == "bilinear" else 2, weigh)
        return ops.move_axis(ops.narrow(result, x.rank - 2, 0, made), x.rank - 2, axis)
    weights = weigh(ops.unsqueeze(ops.iota(given), 1), ops.unsqueeze(ops.iota(made), 0))
    total = ops.unsqueeze(ops.reduce(weights, "sum", [0]), 0)
    return _times(x, axis, ops.div(weights, ops.where(ops.eq(total, 0), 1, total)))


def _resized_levels(
    x: Node, axis: int, made: Size, scale: float | None, mode: str, align_corners: bool, antialias: bool
) -> Node:
    """torch resizes uint8 one axis at a time, with weights of 16 bits, and rounds after each."""
    given = x.shape[axis]
    if not isinstance(given, int) or not isinstance(made, int):
        return _levels_of_any_size(x, axis, made, scale, mode, align_corners, antialias)
    if given == made:
        return x
    weights = _weights(given, made, scale, mode, align_corners, antialias, torch.float64)
    bits = next((bits for bits in range(22) if int(0.5 + float(weights.max()) * 2 ** (bits + 1)) >= 1 << 15), 22)
    whole = (weights * 2**bits + 0.5 * weights.sign()).trunc()
    dtype = torch.float32 if 256 * whole.abs().sum(0).max() + 2**bits < EXACT_IN_FLOAT else torch.float64
    total = ops.add(_times(ops.cast(x, dtype), axis, constant(whole.to(dtype))), 2 ** (bits - 1))
    return ops.cast(
        ops.pointwise(prims.CLIP, ops.pointwise(prims.FLOOR, ops.mul(total, 2.0**-bits)), low=0.0, high=255.0), x.dtype
    )


def _levels_of_any_size(
    x: Node, axis: int, made: Size, scale: float | None, mode: str, align_corners: bool, antialias: bool
) -> Node:
    """The same with weights that the graph computes. It takes their low bits apart, so that float32 sums exactly."""
    given = x.shape[axis]
    if max(sizes.high(made), sizes.high(given)) > CHEAP_SLOTS:
        raise Unsupported(
            "This resizes uint8 from or to a size that has no bound.",
            "Give that size one, as min(height, 1333) does, or resize floats.",
        )
    step, radius = _step(given, made, scale, align_corners, torch.float64), 1 if mode == "bilinear" else 2
    bands = banded.Bands(given, made, ops.iota(sizes.high(made)), None if align_corners or scale else radius)
    weights = bands.weights(
        functools.partial(_widened_filter, step, mode)
        if antialias
        else functools.partial(_nearest_taps, step, mode, align_corners, given)
    )
    units = constant(2.0 ** torch.arange(_WEIGHT_BITS - 1, _MOST_BITS + 1, dtype=torch.float64))
    fits = ops.lt(ops.add(ops.mul(ops.reduce(weights, "max", [0, 1, 2]), units), 0.5), 2**_WEIGHT_BITS)
    unit = ops.reduce(ops.where(fits, units, 1), "max", [0])
    size = ops.pointwise(prims.FLOOR, ops.add(ops.mul(ops.pointwise(prims.ABS, weights), unit), 0.5))
    whole = ops.cast(ops.where(ops.lt(weights, 0), ops.sub(0, size), size), torch.float32)
    high = ops.pointwise(prims.ROUND, ops.mul(whole, 1 / _LOW_UNIT))
    low = ops.sub(whole, ops.mul(high, _LOW_UNIT))
    most = ops.reduce(ops.reduce(ops.pointwise(prims.ABS, low), "sum", [2]), "max", [0, 1])
    require(ops.lt(most, EXACT_IN_FLOAT / 256), "uint8 is shrunk more than 500 times", "range")
    rows, unit = ops.move_axis(x, axis, x.rank - 2), ops.cast(ops.div(unit, _LOW_UNIT), torch.float32)
    carry = ops.pointwise(prims.FLOOR, ops.mul(bands.applied(low, rows), 1 / _LOW_UNIT))
    total = ops.add(ops.add(bands.applied(high, rows), carry), ops.mul(unit, 0.5))
    levels = ops.pointwise(
        prims.CLIP, ops.pointwise(prims.FLOOR, ops.mul(total, ops.div(1, unit))), low=0.0, high=255.0
    )
    return ops.move_axis(ops.narrow(ops.cast(levels, x.dtype), x.rank - 2, 0, made), x.rank - 2, axis)


def _as_one_operator(x: Node, shape: tuple[Size, ...], scales: Scales, mode: str, align_corners: bool) -> Node:
    """ONNX's `Resize`, where it reads the same pixels as torch."""
    given, made = fixed(x.shape[2:]), fixed(shape[2:])
    if x.rank != 4 or x.dtype != torch.float32 or mode not in ("nearest", "bilinear") or min(made) == 1:
        raise Decline
    for old, new, scale in zip(given, made, scales, strict=True):
        factor = new / old
        if (scale and scale != factor) or (mode == "nearest" and factor not in (1, 2, 4, 8)):
            raise Decline
    call = BoundFunction.of(
        F.interpolate, x, made, mode=mode, align_corners=None if mode == "nearest" else align_corners
    )
    return layer("resize", call, shape, mode=mode, align_corners=align_corners)


def _require_same_spread(x: Node, shape: tuple[Size, ...], mode: str, antialias: bool) -> None:
    """A weight of 0 makes NaN of an infinity, and spreads a NaN. torch has such weights in other places than we do."""
    kept = [made == given for made, given in zip(shape[2:], x.shape[2:], strict=True)]
    spreads_alike = not antialias and not (all(kept) if mode == "bicubic" else any(kept) and not all(kept))
    (require_no_infinity if spreads_alike else require_finite)(x, "a value that is resized")


def _resize(
    mode: str,
    antialias: bool,
    x: Node,
    output_size: Sequence[Size] | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Node:
    factors: Scales = scale_factors or (scales_d, scales_h, scales_w or scales)[2 - x.rank :]
    if output_size is None:
        scaled = zip(x.shape[2:], scale_factors or (), strict=True)
        output_size = [_scaled(size, factor) for size, factor in scaled]
    shape = (*x.shape[:2], *map(as_extent, output_size))
    for size in (*x.shape[2:], *shape[2:]):
        require(sizes.less(0, size), "a resize from or to no pixels")
    if x.is_float and not mode.startswith("nearest"):
        _require_same_spread(x, shape, mode, antialias)
    if shape == x.shape and all(factor in (None, 1) for factor in factors):
        return x
    if antialias and not all(isinstance(size, int) for size in (*x.shape[2:], *shape[2:])):
        keeps_rows = ops.either(sizes.equal(shape[2], 1), sizes.equal(shape[2], x.shape[2]))
        message = "torch's result for one column with antialias depends on the layout in memory"
        require(ops.either(sizes.less(1, shape[3]), keeps_rows), message, "range")
    if not antialias:
        try:
            return _as_one_operator(x, shape, factors, mode, align_corners)
        except Decline:
            pass
    if x.dtype == torch.uint8 and x.rank == 4 and not mode.startswith("nearest"):
        for axis in (3, 2):
            x = _resized_levels(x, axis, shape[axis], factors[axis - 2], mode, align_corners, antialias)
        return x
    if not x.is_float and not mode.startswith("nearest"):
        raise Decline
    result = x if mode.startswith("nearest") else ops.cast(x, widened(x.dtype))
    # Whole rows are the fastest to take, so a large picture that may shrink loses those first.
    may_shrink = sizes.high(shape[2]) < sizes.high(x.shape[2])
    for axis, scale in list(enumerate(factors, 2))[:: 1 if may_shrink else -1]:
        if mode.startswith("nearest"):
            result = _nearest(result, axis, shape[axis], scale, centred=mode != "nearest")
        elif antialias:
            result = _antialiased(result, axis, shape[axis], scale, mode, align_corners)
        elif mode == "bicubic" or shape[axis] != x.shape[axis]:
            result = _blended(result, axis, shape[axis], scale, align_corners, cubic=mode == "bicubic")
    return ops.cast(result, x.dtype)


for _names, _mode in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": "nearest-exact",
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": "bilinear",
    "upsample_bicubic2d": "bicubic",
}.items():
    lowers(_names)(functools.partial(_resize, _mode, False))
for _mode in ("bilinear", "bicubic"):
    lowers(f"_upsample_{_mode}2d_aa")(functools.partial(_resize, _mode, True))


@lowers("grid_sampler grid_sampler_2d")
def grid_sample(x: Node, grid: Node, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Node:
    if x.rank != 4:
        raise Decline
    grid = with_size(grid, 0, x.shape[0], "the batch sizes of grid_sample do not match")
    _, height, width = fixed(x.shape[1:])
    # Runtimes turn a coordinate into an integer unchecked. Beyond `far`, all but reflection gives the same.
    far = _FARTHEST_REFLECTED if padding_mode == _REFLECTION else _WELL_OUTSIDE
    if padding_mode == _REFLECTION or (align_corners and 1 in (height, width)):
        is_near = ops.lt(ops.pointwise(prims.ABS, grid), _FARTHEST_REFLECTED)
        require(ops.invert(ops.any_of(ops.invert(is_near))), "a coordinate is NaN or lies very far outside", "range")
    if interpolation_mode == _BILINEAR and padding_mode != _ZEROS:  # at the border, runtimes read one pixel more
        require_finite(x, "a value that is sampled")
    near = ops.where(ops.lt(-far, grid), ops.minimum(grid, far), -far)
    settings = {"mode": interpolation_mode, "padding": padding_mode, "align_corners": align_corners}
    result = make(prims.GRID_SAMPLE, [x, near], (*x.shape[:2], *grid.shape[1:3]), x.dtype, **settings)
    if interpolation_mode == _NEAREST or (interpolation_mode == _BILINEAR and padding_mode != _ZEROS):
        return result
    pixels = ops.mul(
        grid, constant(torch.tensor([(n - 1 if align_corners else n) / 2 for n in (width, height)], dtype=grid.dtype))
    )
    zero_or_nan = ops.reduce(
        ops.sub(pixels, pixels), "sum", [3]
    )  # eager's weights are NaN where a pixel's place is not finite
    return ops.add(result, ops.unsqueeze(zero_or_nan, 1))
