"""Sorting, and what rests on it: top-k, medians, `unique`, `searchsorted`, `repeat_interleave`."""

from __future__ import annotations

import torch
from torch import Tensor

from stillgraph.exporters.lowering.common import (
    Value,
    also_on_scalars,
    as_extent,
    as_node,
    axis_of,
    expand_to,
    fixed,
    is_nan,
    result_dtype,
    with_size,
)
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import composes, lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size


@lowers("topk")
def topk(x: Node, k: Size, dim: int, largest: bool, sorted: bool = True) -> tuple[Node, Node]:
    if not x.shape:
        return x, sizes.node(0)
    axis = axis_of(dim, x.rank)
    require(ops.both(sizes.less_equal(0, k), sizes.less_equal(k, x.shape[axis])), "k is out of range in topk")
    k = k if isinstance(k, int) else sizes.minimum(sizes.maximum(k, 0), x.shape[axis])
    places = ops.topk(x, k, axis, largest)
    return ops.gather_elements(x, places, axis), places


@lowers("sort.default sort.stable")
def sort(x: Node, dim: int, descending: bool, stable: bool | None = None) -> tuple[Node, Node]:
    if not x.shape:
        return x, sizes.node(0)
    axis = axis_of(dim, x.rank)
    places = ops.topk(x, x.shape[axis], axis, descending, stable=bool(stable))
    return ops.gather_elements(x, places, axis), places


def _at_rank(x: Node, axis: int, place: Size, keepdim: bool) -> tuple[Node, Node]:
    values, places = (ops.pick(part, axis, place) for part in sort(x, axis, False))
    return (ops.unsqueeze(values, axis), ops.unsqueeze(places, axis)) if keepdim else (values, places)


@lowers("kthvalue.default")
@also_on_scalars
def kthvalue(x: Node, k: Size, dim: int, keepdim: bool) -> tuple[Node, Node]:
    axis = axis_of(dim, x.rank)
    require(ops.both(sizes.less(0, k), sizes.less_equal(k, x.shape[axis])), "k is out of range in kthvalue")
    return _at_rank(x, axis, sizes.sub(k, 1), keepdim)


def _median(x: Node, axis: int, keepdim: bool) -> tuple[Node, Node]:
    value, place = _at_rank(x, axis, sizes.floor_div(sizes.maximum(sizes.sub(x.shape[axis], 1), 0), 2), keepdim)
    if not x.is_float:
        return value, place
    has_nan = ops.any_of(is_nan(x), [axis], keepdim)
    first_nan = ops.reshape(ops.argmax(is_nan(x), axis), place.shape)
    return ops.where(has_nan, torch.nan, value), ops.where(has_nan, first_nan, place)


@lowers("median.dim")
@also_on_scalars
def median_along(x: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
    require(sizes.less(0, x.shape[axis_of(dim, x.rank)]), "the median of nothing")
    return _median(x, axis_of(dim, x.rank), keepdim)


@lowers("median.default")
def median(x: Node) -> Node:
    x = ops.flatten(x)
    if not x.is_float:
        require(sizes.less(0, x.shape[0]), "the median of nothing")
        return _median(x, 0, False)[0]
    return ops.where(sizes.equal(x.shape[0], 0), torch.nan, _median(x, 0, False)[0])


@composes("nanmedian.dim")
def nanmedian_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    if not x.dim() or not x.is_floating_point():
        return x.median(dim, keepdim)
    require_all(x.shape[dim] > 0, "the median of nothing")
    middle = ((~x.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    parts = [part.gather(dim, middle) for part in x.sort(dim=dim, stable=True)]
    return tuple(parts if keepdim else (part.squeeze(dim) for part in parts))


@composes("nanmedian.default")
def nanmedian(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x.median()
    return nanmedian_along(torch.cat([x.flatten(), x.new_full((1,), torch.nan)]), 0, False)[0]


def _runs(rows: Node) -> tuple[Node, Node, Node]:
    """For runs of equal rows: where each starts, the run of each row, and their lengths."""
    places = ops.iota(rows.shape[0])
    previous = ops.gather(rows, ops.maximum(ops.sub(places, 1), 0), 0)
    is_start = ops.either(ops.any_of(ops.invert(ops.eq(rows, previous)), range(1, rows.rank)), ops.eq(places, 0))
    starts = ops.nonzero(is_start)
    run = ops.maximum(ops.sub(ops.cumsum(ops.cast(is_start, torch.int64), 0), 1), 0)
    ones = ops.full(run.shape, 1, torch.int64)
    return starts, run, ops.scatter(ops.full(starts.shape, 0, torch.int64), run, ones, 0, "sum")


def _sorted_rows(rows: Node) -> Node:
    """The lexicographic order: one stable sort for each column, from the last on."""
    table = ops.reshape(rows, (rows.shape[0], sizes.product(rows.shape[1:])))
    order = ops.iota(rows.shape[0])
    for column in reversed(range(fixed(table.shape[1:])[0])):
        keys = ops.gather(ops.pick(table, 1, column), order, 0)
        order = ops.gather(order, ops.topk(keys, keys.shape[0], 0, largest=False, stable=True), 0)
    return order


def _unique(x: Node, dim: int | None, consecutive: bool, return_inverse: bool, return_counts: bool) -> tuple[Node, ...]:
    rows = ops.flatten(x) if dim is None else ops.move_axis(x, axis_of(dim, x.rank), 0)
    require(sizes.less(0, sizes.product(rows.shape[1:])), "unique of rows without entries")
    if dim is not None and x.is_float and not consecutive:
        require(ops.invert(ops.any_of(is_nan(x))), "a row holds a NaN, which eager cannot sort", "range")
    order = ops.iota(rows.shape[0]) if consecutive else _sorted_rows(rows)
    rows = ops.gather(rows, order, 0)
    starts, run, lengths = _runs(rows)
    values = ops.gather(rows, starts, 0)
    inverse = run if consecutive else ops.scatter(run, order, run, 0)
    nothing = ops.full([0], 0, torch.int64)
    if dim is not None:
        return ops.move_axis(values, 0, axis_of(dim, x.rank)), inverse, lengths
    return (
        values,
        ops.reshape(inverse, x.shape) if return_inverse else nothing,
        lengths if return_counts else nothing,
    )


@lowers("_unique2 unique_dim", limit="With `dim`, the other axes must be fixed.")
def unique(
    x: Node, sorted: bool, return_inverse: bool, return_counts: bool, dim: int | None = None
) -> tuple[Node, ...]:
    return _unique(x, dim, False, return_inverse, return_counts)


@lowers("unique_consecutive unique_dim_consecutive")
def unique_consecutive(x: Node, return_inverse: bool, return_counts: bool, dim: int | None) -> tuple[Node, ...]:
    return _unique(x, dim, True, return_inverse, return_counts)


def _bisect(sequence: Node, values: Node, right: bool) -> Node:
    """For each value, how many entries on the last axis of `sequence` come before it.

    It takes eager's own steps, and so agrees also where the sequence is not sorted or holds NaN.
    """
    length = sequence.shape[-1]
    low, high = ops.full(values.shape, 0, torch.int64), ops.expand(sizes.node(length), values.shape)
    last = sizes.node(sizes.maximum(sizes.sub(length, 1), 0))
    for _ in range(min(sizes.high(length), 1 << 31).bit_length()):
        middle = ops.div(ops.add(low, high), 2)
        entry = ops.gather_elements(sequence, ops.minimum(middle, last), sequence.rank - 1)
        is_before = ops.both(ops.invert(ops.lt(values, entry) if right else ops.le(values, entry)), ops.lt(low, high))
        low, high = ops.where(is_before, ops.add(middle, 1), low), ops.where(is_before, high, middle)
    return ops.minimum(low, sizes.node(length))


@lowers("searchsorted")
def searchsorted(
    sorted_sequence: Node,
    x: Value,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    dtype = result_dtype(sorted_sequence, x)
    sequence, values = ops.cast(sorted_sequence, dtype), as_node(x, dtype)
    if sorter is not None:
        sorter = with_size(sorter, sorter.rank - 1, sequence.shape[-1], "the sorter does not match")
        sequence = ops.gather_elements(sequence, sorter, sequence.rank - 1)
    for axis in range(sequence.rank - 1):
        values = with_size(values, axis, sequence.shape[axis], "sizes do not match in searchsorted")
    return ops.cast(_bisect(sequence, values, right or side == "right"), torch.int32 if out_int32 else torch.int64)


@lowers("bucketize")
def bucketize(x: Value, boundaries: Node, out_int32: bool, right: bool) -> Node:
    return searchsorted(boundaries, x, out_int32, right)


@lowers("isin.Tensor_Tensor")
def isin(elements: Node, test_elements: Node, assume_unique: bool, invert: bool) -> Node:
    dtype = result_dtype(elements, test_elements)
    pairs = ops.eq(ops.unsqueeze(ops.cast(elements, dtype), elements.rank), ops.flatten(ops.cast(test_elements, dtype)))
    found = ops.any_of(pairs, [elements.rank])
    return ops.invert(found) if invert else found


@lowers("repeat_interleave.Tensor", limit="Needs a capacity, unless the repeats have a known range.")
def repeated_places(repeats: Node, output_size: Size | None = None) -> Node:
    counts = ops.cast(repeats, torch.int64)
    require(ops.invert(ops.any_of(ops.lt(counts, 0))), "a negative number of repeats")
    total = ops.reduce(counts, "sum", [0])
    if output_size is not None:
        require(sizes.equal(total, output_size), "output_size is not the sum of the repeats")
    places = ops.iota(as_extent(total if output_size is None else output_size))
    return ops.cast(_bisect(ops.cumsum(counts, 0), places, right=True), repeats.dtype)


def _repeated_evenly(x: Node, axis: int, times: Size) -> Node:
    places = ops.iota(sizes.mul(x.shape[axis], as_extent(times)))
    return ops.gather(x, ops.div(places, sizes.node(sizes.maximum(times, 1))), axis)


@lowers("repeat_interleave.self_int")
def repeat_evenly(x: Node, repeats: Size, dim: int | None, output_size: Size | None = None) -> Node:
    return (
        _repeated_evenly(ops.flatten(x), 0, repeats)
        if dim is None
        else _repeated_evenly(x, axis_of(dim, x.rank), repeats)
    )


@lowers("repeat_interleave.self_Tensor")
def repeat_interleave(x: Node, repeats: Node, dim: int | None, output_size: Size | None = None) -> Node:
    x, axis = (ops.flatten(x), 0) if dim is None else (x, axis_of(dim, x.rank))
    places = repeated_places(expand_to(ops.flatten(repeats), [x.shape[axis]]), output_size)
    return ops.gather(x, ops.cast(places, torch.int64), axis)
