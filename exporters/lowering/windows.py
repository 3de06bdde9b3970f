"""Convolution and pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import reductions
from stillgraph.exporters.lowering.common import fixed, is_nan, require_equal
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.exporters.lowering.shapes import constant_pad
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size

Ints = Sequence[int] | int


def _each(values: Ints, axes: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else values
    return fixed(values) * (axes if len(values) == 1 else 1)


def _refuse_integers(x: Node, what: str) -> None:
    if not x.is_float:
        raise Unsupported(f"ONNX has no {what} of integers.", "Convert the tensors with float() first.")


def _require_windows(x: Node, result: Node) -> Node:
    require(sizes.less(0, x.shape[1]), "there are no channels")
    for given, made in zip(x.shape[2:], result.shape[2:], strict=True):
        require(sizes.less(0, sizes.minimum(given, made)), "the input is too short for the window")
    return result


@lowers("convolution")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    transposed: bool = False,
    output_padding: Ints = 0,
) -> Node:
    if x.rank == weight.rank - 1:
        batch = convolution(
            ops.unsqueeze(x, 0), weight, bias, stride, padding, dilation, groups, transposed, output_padding
        )
        return ops.squeeze(batch, 0)
    kernel = fixed([*weight.shape, groups])[2:-1]
    stride, dilation, output_padding = (_each(values, len(kernel)) for values in (stride, dilation, output_padding))
    if isinstance(padding, str):
        totals = [
            spacing * (size - 1) if padding == "same" else 0 for size, spacing in zip(kernel, dilation, strict=True)
        ]
        x = constant_pad(x, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    if x.dtype != weight.dtype or x.rank != weight.rank:
        raise RuntimeError("the input of a convolution does not match its weight in dtype or rank")
    _refuse_integers(x, "convolution")
    require_equal(x.shape[1], weight.dims[0] if transposed else weight.dims[1] * groups, "the channels do not match")
    if any(extra >= step for extra, step in zip(output_padding, stride, strict=True)):  # onnxruntime refuses that
        whole = convolution(x, weight, None, stride, 0, dilation, groups, transposed)
        sides = zip(_each(padding, len(kernel))[::-1], output_padding[::-1], strict=True)
        cropped = constant_pad(whole, [side for cut, extra in sides for side in (-cut, extra - cut)])
        return ops.add(cropped, ops.along(bias, 1, x.rank)) if bias else cropped
    window = {"stride": stride, "padding": _each(padding, len(kernel)), "dilation": dilation}
    extra = {"transposed": transposed, "output_padding": output_padding, "groups": groups}
    return _require_windows(x, ops.conv(x, weight, *([bias] if bias else []), **window, **extra))


lowers("conv1d conv2d conv3d")(convolution)
lowers("conv_transpose1d conv_transpose2d conv_transpose3d")(functools.partial(convolution, transposed=True))


def _pooled(
    kind: str,
    x: Node,
    axes: int,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    count_padding: bool,
) -> Node:
    if x.rank == axes + 1:
        return ops.squeeze(
            _pooled(kind, ops.unsqueeze(x, 0), axes, kernel, stride, padding, dilation, ceil_mode, count_padding),
            0,
        )
    window = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    each = {name: _each(values, axes) for name, values in window.items()}
    return _require_windows(x, ops.pool(x, kind=kind, ceil_mode=ceil_mode, count_padding=count_padding, **each))


def max_pool(
    axes: int, x: Node, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Node:
    if not x.is_float and max(map(abs, x.bounds)) > 2**53:
        is_wide = ops.either(ops.lt(2**53, x), ops.lt(x, -(2**53)))
        require(ops.invert(ops.any_of(is_wide)), "max pooling of integers beyond 2**53", "range")
    result = _pooled(
        "max",
        x if x.is_float else ops.cast(x, torch.float64),
        axes,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        False,
    )
    return ops.cast(result, x.dtype)


def _unless_nan(best: Node, entries: Node, inside: Node, axis: int) -> Node:
    """`best`, or the place of the last NaN of a window along `axis`, which torch's poolings take."""
    if not entries.is_float:
        return best
    last = ops.reduce(
        ops.where(ops.both(inside, is_nan(entries)), ops.positions(entries, axis), -1), "max", [axis], True
    )
    return ops.where(ops.lt(last, 0), best, ops.maximum(last, 0))


def _max_pool_with_indices(
    axes: int, x: Node, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Node, Node]:
    """Lays each window out along a last axis, and takes the first best entry of it."""
    result = max_pool(axes, x, kernel_size, stride, padding, dilation, ceil_mode)
    kernel, stride, padding, dilation = (
        _each(v, axes) for v in (kernel_size, stride or kernel_size, padding, dilation)
    )
    places, inside = sizes.node(0), ops.full((), True, torch.bool)
    for axis, (given, made) in enumerate(zip(x.shape[-axes:], result.shape[-axes:], strict=True)):
        starts = ops.along(ops.sub(ops.mul(ops.iota(made), stride[axis]), padding[axis]), axis, 2 * axes)
        place = ops.add(starts, ops.along(ops.mul(ops.iota(kernel[axis]), dilation[axis]), axes + axis, 2 * axes))
        inside = ops.both(inside, ops.both(ops.le(0, place), ops.lt(place, sizes.node(given))))
        places = ops.add(ops.mul(places, sizes.node(given)), place)
    table = (*result.shape[-axes:], sizes.product(kernel))
    places, inside = ops.reshape(places, table), ops.reshape(inside, table)
    entries = ops.gather(ops.reshape(x, (*x.shape[:-axes], sizes.product(x.shape[-axes:]))), places, x.rank - axes)
    first = _unless_nan(
        ops.argmax(ops.both(inside, ops.eq(entries, ops.unsqueeze(result, x.rank))), x.rank), entries, inside, x.rank
    )
    return result, ops.squeeze(ops.gather_elements(ops.expand(places, entries.shape), first, x.rank), x.rank)


def avg_pool(
    axes: int,
    x: Node,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Node:
    def mean(values: Node, padded: Ints, ceil: bool = ceil_mode, counted: bool = True) -> Node:
        return _pooled("avg", values, axes, kernel_size, stride, padded, 1, ceil, counted)

    _refuse_integers(x, "average pooling")
    for size, width in zip(x.shape[-3:], _each(kernel_size, axes), strict=True) if axes == 3 else ():
        require(sizes.less_equal(width, size), "the input is too short for the window")
    is_fixed = all(isinstance(size, int) for size in x.shape[-axes:])
    has_whole_windows = not ceil_mode and (count_include_pad or not any(_each(padding, axes)))
    if divisor_override is None and (has_whole_windows or (is_fixed and not ceil_mode)):
        return mean(x, padding, counted=count_include_pad)
    # Only whole windows are pooled, over explicit zeros; the same on ones tells each window's divisor.
    shape = mean(x, padding).shape
    sides = [side for width in reversed(_each(padding, axes)) for side in (width, width)]
    overhang = [side for step in reversed(_each(stride or kernel_size, axes)) for side in (0, step)]

    def over_zeros(values: Node) -> Node:
        values = mean(constant_pad(values, overhang), 0, ceil=False)
        for axis in range(-axes, 0):
            values = ops.narrow(values, values.rank + axis, 0, shape[axis])
        return values

    if divisor_override is not None:
        return ops.mul(
            over_zeros(constant_pad(x, sides)),
            torch.Size(_each(kernel_size, axes)).numel() / divisor_override,
        )
    ones = constant_pad(ops.full((1, *x.shape[-axes:]), 1, x.dtype), sides, int(count_include_pad))
    return ops.div(over_zeros(constant_pad(x, sides)), over_zeros(ones))


def _bins(length: Size, bins: int) -> tuple[Node, Node]:
    """For each bin of an adaptive pooling, the places that it may cover, and which of them it does."""
    edges = ops.mul(ops.unsqueeze(ops.iota(bins), 1), sizes.node(length))
    starts, ends = (
        ops.div(edges, bins),
        ops.div(ops.add(edges, sizes.node(sizes.add(length, bins - 1))), bins),
    )
    places = ops.add(starts, ops.iota(sizes.minimum(sizes.add(sizes.floor_div(length, bins), 2), length)))
    return places, ops.lt(places, ends)


def _adaptive_avg_pool(axes: int, x: Node, output_size: Sequence[Size]) -> Node:
    targets = dict(zip(range(x.rank - axes, x.rank), _each(output_size, axes), strict=True))  # type: ignore[arg-type]
    if set(targets.values()) == {1}:
        return ops.reduce(x, "mean", targets, keep=True)
    for axis in targets:
        require(sizes.less(0, x.shape[axis]), "a pooling of nothing")
    if all(isinstance(size := x.shape[axis], int) and size % bins == 0 for axis, bins in targets.items()):
        kernel = [fixed([x.shape[axis]])[0] // bins for axis, bins in targets.items()]
        return x if set(kernel) == {1} else _pooled("avg", x, axes, kernel, kernel, 0, 1, False, True)
    for axis, bins in targets.items():
        places, covered = _bins(x.shape[axis], bins)
        covered = ops.along(covered, axis + 1, x.rank + 1)
        total = ops.reduce(ops.where(covered, ops.gather(x, places, axis), 0), "sum", [axis + 1])
        x = ops.div(total, ops.reduce(ops.cast(covered, x.dtype), "sum", [1]))
    return x


def _adaptive_max_pool(axes: int, x: Node, output_size: Sequence[int]) -> tuple[Node, Node]:
    first = x.rank - axes
    reductions.require_entries(x, list(range(first, x.rank)))
    flat = ops.expand(ops.reshape(ops.iota(sizes.product(x.shape[first:])), x.shape[first:]), x.shape)
    for axis, bins in reversed(list(enumerate(_each(output_size, axes), first))):
        places, covered = _bins(x.shape[axis], bins)
        places = ops.where(covered, places, ops.narrow(places, 1, 0, 1))
        entries = ops.gather(x, places, axis)
        x, best = reductions.extreme_and_place(True, entries, axis + 1, keepdim=False)
        best = _unless_nan(ops.unsqueeze(best, axis + 1), entries, ops.along(covered, axis + 1, entries.rank), axis + 1)
        flat = ops.squeeze(ops.gather_elements(ops.gather(flat, places, axis), best, axis + 1), axis + 1)
    return x, flat


for _axes in (1, 2, 3):
    lowers(f"max_pool{_axes}d")(functools.partial(max_pool, _axes))
    lowers(f"max_pool{_axes}d_with_indices")(functools.partial(_max_pool_with_indices, _axes))
    lowers(f"avg_pool{_axes}d")(functools.partial(avg_pool, _axes))
    lowers(f"adaptive_max_pool{_axes}d")(functools.partial(_adaptive_max_pool, _axes))
    _names = f"adaptive_avg_pool{_axes}d" + (f" _adaptive_avg_pool{_axes}d" if _axes > 1 else "")
    lowers(_names, limit="The output size must be fixed.")(functools.partial(_adaptive_avg_pool, _axes))
