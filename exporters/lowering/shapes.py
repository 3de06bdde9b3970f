"""Views, and operators that rearrange entries."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from stillgraph.exporters.lowering.common import (
    Decline,
    Dims,
    Value,
    as_extent,
    as_node,
    axes_of,
    axis_of,
    checked_index,
    expand_to,
    require_equal,
    with_size,
)
from stillgraph.exporters.lowering.indexing import put_slice
from stillgraph.exporters.lowering.oracle import concrete, decide, require
from stillgraph.exporters.lowering.registry import composes, lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.graph import Node, Size, as_size

_FEW_PIECES = "Each number of pieces is a path."


@lowers("alias detach contiguous lift_fresh positive resolve_conj resolve_neg prims::view_of", view=True)
def alias(x: Node) -> Node:
    return x


def _resolved(total: Size, shape: Sequence[Size]) -> list[Size]:
    """`shape` with its -1 worked out. Eager raises unless it holds `total` entries."""
    result = [size if size == -1 else as_extent(size) for size in shape]
    if -1 in result:
        others = sizes.product(size for size in result if size != -1)
        require(sizes.less(0, others), "a reshape of no elements has an ambiguous -1")
        rest = sizes.floor_div(total, others)
        result[result.index(-1)] = rest if sizes.exact_quotient(total, others) is not None else as_extent(rest)
    require_equal(sizes.product(result), total, "a reshape does not fit the number of elements")
    return result


@lowers("view.default _unsafe_view", view=True)
def view(x: Node, size: Sequence[Size]) -> Node:
    return ops.reshape(x, _resolved(sizes.product(x.shape), size))


@lowers("reshape", view=True)
def reshape(x: Node, shape: Sequence[Size]) -> Node:
    return view(x, shape)


@lowers("flatten.using_ints", view=True)
def flatten(x: Node, start_dim: int, end_dim: int) -> Node:
    first, last = axis_of(start_dim, x.rank), axis_of(end_dim, x.rank)
    return ops.reshape(x, (*x.shape[:first], sizes.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@lowers("unflatten.int", view=True)
def unflatten(x: Node, dim: int, sizes: Sequence[Size]) -> Node:
    axis = axis_of(dim, x.rank)
    return ops.reshape(x, ops.replaced(x.shape, axis, *_resolved(x.shape[axis], sizes)))


@lowers("squeeze", view=True, limit="A data-dependent axis that may be 1 is a branch.")
def squeeze(x: Node, dim: Dims = None) -> Node:
    for axis in reversed(axes_of(dim, x.rank) if dim != [] else []):
        if decide(sizes.equal(x.shape[axis], 1)):
            x = ops.squeeze(x, axis) if x.shape[axis] == 1 else ops.pick(x, axis, 0)
    return x


@lowers("unsqueeze", view=True)
def unsqueeze(x: Node, dim: int) -> Node:
    return ops.unsqueeze(x, axis_of(dim, x.rank + 1))


@lowers("permute", view=True)
def permute(x: Node, dims: Sequence[int]) -> Node:
    return ops.permute(x, [axis_of(dim, x.rank) for dim in dims])


@lowers("transpose.int t", view=True)
def transpose(x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    swap = {axis_of(dim0, x.rank): axis_of(dim1, x.rank), axis_of(dim1, x.rank): axis_of(dim0, x.rank)}
    return ops.permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("expand broadcast_to", view=True)
def expand(x: Node, size: Sequence[Size]) -> Node:
    return expand_to(x, [x.shape[axis] if n == -1 else as_extent(n) for axis, n in enumerate(size, -len(size))])


@lowers("prims::broadcast_in_dim", view=True)
def broadcast_in_dim(x: Node, shape: Sequence[Size], broadcast_dimensions: Sequence[int]) -> Node:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return expand(ops.reshape(x, [own.get(axis, 1) for axis in range(len(shape))]), shape)


def _from_start(position: Size, length: Size) -> Size:
    """A bound of a slice, counted from the start and not below 0."""
    from_end = sizes.maximum(sizes.add(position, length), 0)
    return sizes.choose(sizes.less(position, 0), from_end, sizes.maximum(position, 0))


def _span(length: Size, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    if step <= 0:
        raise ValueError("step must be greater than zero")
    first = _from_start(start or 0, length)
    last = length if end is None or sizes.low(end) >= 2**62 else sizes.minimum(_from_start(end, length), length)
    covered = sizes.maximum(sizes.sub(last, first), 0)
    if isinstance(start, int) and start < 0:
        covered = sizes.minimum(length, -start) if last == length else sizes.minimum(covered, -start)
    elif start and end is not None and sizes.low(start) >= 0 and sizes.low(end) >= 0:
        covered = sizes.minimum(covered, sizes.maximum(sizes.sub(end, start), 0))
    if sizes.high(covered) >= UNBOUNDED:  # so that the length's capacity bounds it
        covered = as_size(ops.minimum(sizes.node(covered), sizes.node(length)))
    return sizes.minimum(first, sizes.high(length)), sizes.floor_div(sizes.add(covered, step - 1), step)


@lowers("slice", view=True)
def slice_(x: Node, dim: int, start: Size | None, end: Size | None, step: Size) -> Node:
    axis, step = axis_of(dim, x.rank), concrete(step)
    return ops.narrow(x, axis, *_span(x.shape[axis], start, end, step), step)


@lowers("select.int", view=True)
def select(x: Node, dim: int, index: Size) -> Node:
    if not x.shape:
        raise IndexError("invalid index of a 0-dim tensor")
    axis = axis_of(dim, x.rank)
    return ops.gather(x, checked_index(sizes.node(index), x.shape[axis]), axis)


@lowers("narrow.default", view=True)
def narrow(x: Node, dim: int, start: Size, length: Size) -> Node:
    axis = axis_of(dim, x.rank)
    start = sizes.choose(sizes.less(start, 0), sizes.add(start, x.shape[axis]), start)
    fits = ops.both(sizes.less_equal(start, x.shape[axis]), sizes.less_equal(length, sizes.sub(x.shape[axis], start)))
    require(ops.both(fits, sizes.less_equal(0, sizes.minimum(start, length))), "narrow is out of range")
    return ops.narrow(x, axis, start, sizes.minimum(sizes.maximum(length, 0), sizes.high(x.shape[axis])))


@lowers("split_with_sizes unsafe_split_with_sizes", view=True)
def split_with_sizes(x: Node, split_sizes: Sequence[Size], dim: int) -> list[Node]:
    axis, pieces = axis_of(dim, x.rank), []
    require_equal(sizes.total(split_sizes), x.shape[axis], "the sizes of a split do not add up")
    start: Size = 0
    for length in split_sizes:
        require(sizes.less_equal(0, length), "a size is negative")
        pieces.append(ops.narrow(x, axis, start, sizes.minimum(sizes.maximum(length, 0), sizes.high(x.shape[axis]))))
        start = sizes.add(start, length)
    return pieces


@lowers("tensor_split.tensor_indices_or_sections", view=True)
def split_at(x: Node, tensor_indices_or_sections: Node, dim: int) -> list[Node]:
    cuts = tensor_indices_or_sections
    if cuts.rank != 1 or cuts.dtype != torch.int64 or not x.shape:
        raise Decline
    ends = [as_size(ops.pick(cuts, 0, place)) for place in range(concrete(cuts.shape[0]))]
    return [slice_(x, dim, start, end, 1) for start, end in zip([0, *ends], [*ends, None], strict=True)]


def _rounded_up(length: Size, divisor: Size) -> Size:
    return sizes.floor_div(sizes.add(length, sizes.sub(divisor, 1)), divisor)


def _pieces(x: Node, dim: int, size: Size, count: int) -> list[Node]:
    return [slice_(x, dim, sizes.mul(size, place), sizes.mul(size, place + 1), 1) for place in range(count)]


@lowers("split.Tensor unsafe_split", view=True, limit=_FEW_PIECES)
def split(x: Node, split_size: Size, dim: int) -> list[Node]:
    length = x.shape[axis_of(dim, x.rank)]
    require(ops.either(sizes.less(0, split_size), sizes.equal(length, 0)), "a split into pieces of no size")
    return _pieces(x, dim, split_size, concrete(sizes.maximum(_rounded_up(length, sizes.maximum(split_size, 1)), 1)))


@lowers("chunk unsafe_chunk", view=True, limit=_FEW_PIECES)
def chunk(x: Node, chunks: int, dim: int) -> list[Node]:
    length = x.shape[axis_of(dim, x.rank)]
    size = _rounded_up(length, chunks)
    count = sizes.choose(sizes.equal(length, 0), chunks, _rounded_up(length, sizes.maximum(size, 1)))
    return _pieces(x, dim, size, concrete(sizes.maximum(sizes.minimum(count, chunks), 1)))


@lowers("unbind.int", view=True, limit=_FEW_PIECES)
def unbind(x: Node, dim: int) -> list[Node]:
    axis = axis_of(dim, x.rank)
    return [ops.pick(x, axis, place) for place in range(concrete(x.shape[axis]))]


@lowers("diagonal.default", view=True)
def diagonal(x: Node, offset: int, dim1: int, dim2: int) -> Node:
    first, second = axis_of(dim1, x.rank), axis_of(dim2, x.rank)
    x = ops.permute(x, [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second])
    rows, columns, down, right = x.shape[-2], x.shape[-1], max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(sizes.sub(rows, down), sizes.sub(columns, right)), 0)
    start = sizes.node(sizes.add(sizes.mul(columns, down), right))
    places = ops.add(ops.mul(ops.iota(length), sizes.node(sizes.add(columns, 1))), start)
    return ops.gather(flatten(x, -2, -1), places, x.rank - 2)


@lowers("unfold", view=True)
def unfold(x: Node, dimension: int, size: int, step: int) -> Node:
    axis = axis_of(dimension, x.rank)
    require(sizes.less_equal(size, x.shape[axis]), "a window is longer than its input")
    starts = ops.mul(ops.iota(ops.window_size(x.shape[axis], size, step, 0, 1, False)), step)
    return ops.move_axis(ops.gather(x, ops.add(ops.unsqueeze(starts, 1), ops.iota(size)), axis), axis + 1, x.rank)


@composes("as_strided_copy.default")
def as_strided_copy(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
    return x.as_strided(size, stride, storage_offset).clone()


@lowers("cat.default")
def cat(tensors: Sequence[Node], dim: int) -> Node:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    pieces = [ops.cast(x, dtype) for x in tensors if x.shape != (0,)] or [ops.cast(tensors[0], dtype)]
    if any(x.rank != pieces[0].rank or not x.rank for x in pieces):
        raise RuntimeError("Tensors must have same number of dimensions, and at least one")
    axis = axis_of(dim, pieces[0].rank)
    for other in set(range(pieces[0].rank)) - {axis}:
        size = min((x.shape[other] for x in pieces), key=lambda size: isinstance(size, Node))
        pieces = [with_size(x, other, size, "sizes do not match in cat or stack") for x in pieces]
    return ops.concat(pieces, axis)


@lowers("stack")
def stack(tensors: Sequence[Node], dim: int) -> Node:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


@lowers("flip")
def flip(x: Node, dims: Sequence[int]) -> Node:
    for axis in axes_of(dims, x.rank) if dims else ():
        x = ops.gather(x, ops.sub(sizes.node(sizes.sub(x.shape[axis], 1)), ops.iota(x.shape[axis])), axis)
    return x


@lowers("roll")
def roll(x: Node, shifts: Sequence[Size], dims: Sequence[int]) -> Node:
    if not dims:
        return ops.reshape(roll(ops.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(dim, x.rank)
        length = sizes.node(sizes.maximum(x.shape[axis], 1))
        x = ops.gather(x, ops.mod(ops.sub(ops.iota(x.shape[axis]), sizes.node(shift)), length), axis)
    return x


@lowers("repeat")
def repeat(x: Node, repeats: Sequence[Size]) -> Node:
    x = ops.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    for axis, times in enumerate(map(as_extent, repeats)):
        length = x.shape[axis]
        if length == 1:
            x = ops.expand(x, ops.replaced(x.shape, axis, times))
        elif times != 1:
            x = ops.gather(x, ops.mod(ops.iota(sizes.mul(length, times)), sizes.node(sizes.maximum(length, 1))), axis)
    return x


def triangle(x: Node, diagonal: Size, upper: bool) -> Node:
    rows = ops.add(ops.positions(x, x.rank - 2), sizes.node(diagonal))
    columns = ops.positions(x, x.rank - 1)
    return ops.where(ops.le(rows, columns) if upper else ops.le(columns, rows), x, 0)


lowers("triu")(functools.partial(triangle, upper=True))
lowers("tril")(functools.partial(triangle, upper=False))


@lowers("diff")
def diff(x: Node, n: int, dim: int, prepend: Node | None, append: Node | None) -> Node:
    x = cat([piece for piece in (prepend, x, append) if piece is not None], dim) if n else x
    for _ in range(n):
        x = ops.pointwise(
            prims.XOR if x.dtype == torch.bool else prims.SUB, slice_(x, dim, 1, None, 1), slice_(x, dim, 0, -1, 1)
        )
    return x


@lowers("slice_scatter")
def slice_scatter(x: Node, src: Node, dim: int, start: Size | None, end: Size | None, step: int) -> Node:
    axis = axis_of(dim, x.rank)
    first, length = _span(x.shape[axis], start, end, step)
    return put_slice(x, expand_to(ops.cast(src, x.dtype), ops.replaced(x.shape, axis, length)), axis, first, step)


@lowers("select_scatter")
def select_scatter(x: Node, src: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x.rank)
    row = ops.unsqueeze(expand_to(ops.cast(src, x.dtype), ops.replaced(x.shape, axis)), axis)
    return put_slice(x, row, axis, checked_index(sizes.node(index), x.shape[axis]), 1)


@lowers("pad_sequence")
def pad_sequence(
    sequences: Sequence[Node], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Node:
    """torch's own asks for each length as a number."""
    if not sequences or len({(x.dtype, x.shape[1:]) for x in sequences}) > 1 or not sequences[0].rank:
        raise Decline
    longest, rows = functools.reduce(sizes.maximum, [x.shape[0] for x in sequences]), []
    for x in sequences:
        if padding_side == "left":
            x = constant_pad(x, [*[0, 0] * (x.rank - 1), sizes.sub(longest, x.shape[0]), 0], padding_value)
        padded = ops.pad(x, [0] * x.rank, (longest, *x.shape[1:]), as_node(padding_value, x.dtype))
        rows.append(ops.unsqueeze(padded, int(not batch_first)))
    return ops.concat(rows, int(not batch_first))


@lowers("constant_pad_nd")
def constant_pad(x: Node, pad: Sequence[Size], value: Value = 0) -> Node:
    fill = as_node(value, x.dtype)
    sides = {
        x.rank - 1 - place: (as_size(pad[2 * place]), as_size(pad[2 * place + 1])) for place in range(len(pad) // 2)
    }
    before, shape = [0] * x.rank, list(x.shape)
    for axis, (left, right) in sides.items():
        shape[axis] = as_extent(sizes.total([x.shape[axis], left, right]))
        if isinstance(left, int) and isinstance(right, int) and min(left, right) >= 0:
            before[axis] = left
        else:
            cut = sizes.add(sizes.minimum(left, 0), sizes.minimum(right, 0))
            require(
                sizes.less_equal(0, sizes.add(x.shape[axis], cut)),
                "a negative padding cuts more than there is",
            )
            places = ops.sub(ops.iota(shape[axis]), sizes.node(left))
            inside = ops.both(ops.le(0, places), ops.lt(places, sizes.node(x.shape[axis])))
            x = ops.where(ops.along(inside, axis, x.rank), ops.gather(x, places, axis), fill)
    return ops.pad(x, before, shape, fill)


def edge_pad(x: Node, padding: Sequence[Size], mode: str) -> Node:
    require(sizes.less(0, x.shape[-len(padding) // 2 - 1] if mode != "circular" else 1), "there are no channels")
    for place in range(len(padding) // 2):
        axis, left, right = x.rank - 1 - place, padding[2 * place], padding[2 * place + 1]
        if mode == "circular" and min(sizes.low(left), sizes.low(right)) < 0:  # it wraps round what the cut leaves
            cuts = [sizes.minimum(left, 0), sizes.minimum(right, 0)]
            x, left, right = constant_pad(x, [*[0, 0] * place, *cuts]), sizes.maximum(left, 0), sizes.maximum(right, 0)
        length = x.shape[axis]
        reach = {
            "replicate": 0,
            "reflect": sizes.maximum(left, right),
            "circular": sizes.sub(sizes.maximum(left, right), 1),
        }
        require(sizes.less(reach[mode], length), "the padding is too wide for its input")
        require(sizes.less(0, sizes.total([length, left, right])), "a negative padding leaves nothing")
        last = sizes.node(sizes.sub(length, 1))
        places = ops.sub(ops.iota(as_extent(sizes.total([length, left, right]))), sizes.node(left))
        if mode == "reflect":
            places = ops.sub(last, ops.pointwise(prims.ABS, ops.sub(last, ops.pointwise(prims.ABS, places))))
        elif mode == "replicate":
            places = ops.minimum(ops.maximum(places, 0), last)
        else:
            places = ops.mod(places, sizes.node(sizes.maximum(length, 1)))
        x = ops.gather(x, places, axis)
    return x


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, padding: edge_pad(x, padding, "reflect"))
lowers("replication_pad1d replication_pad2d replication_pad3d")(lambda x, padding: edge_pad(x, padding, "replicate"))
lowers("_pad_circular")(lambda x, pad: edge_pad(x, pad, "circular"))
