"""Builders of the primitives that move entries."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.graph import Node, Size, as_size, at, make, remake
from stillgraph.rewrites.ir.ops.broadcasting import (
    Operand,
    as_nodes,
    broadcast_shape,
    expand,
    full,
    replaced,
    uniform_value,
)
from stillgraph.rewrites.ir.ops.elementwise import add, mul


def reshape(x: Node, shape: Iterable[Size]) -> Node:
    shape = tuple(map(as_size, shape))
    if (value := uniform_value(x)) is not None:
        return expand(value, shape)
    if x.op is prims.RESHAPE:
        x = x.inputs[0]
    return x if x.shape == shape else make(prims.RESHAPE, [x], shape, x.dtype)


def flatten(x: Node) -> Node:
    return reshape(x, [sizes.product(x.shape)])


def unsqueeze(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axis: int) -> Node:
    return reshape(x, replaced(x.shape, axis))


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector turned so that it broadcasts along `axis` of a tensor of `rank` axes."""
    return reshape(vector, (*vector.shape, *[1] * (rank - axis - 1)))


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    if x.op is prims.PERMUTE:
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if axes == tuple(range(x.rank)):
        return x
    return make(prims.PERMUTE, [x], [x.shape[axis] for axis in axes], x.dtype, axes=axes)


def move_axis(x: Node, source: int, target: int) -> Node:
    axes = [axis for axis in range(x.rank) if axis != source]
    axes.insert(target, source)
    return permute(x, axes)


def iota(length: Size) -> Node:
    return make(prims.IOTA, [], [length], torch.int64)


def positions(x: Node, axis: int) -> Node:
    """0, 1, 2, ... along `axis`, ready to broadcast with `x`."""
    return along(iota(x.shape[axis]), axis, x.rank)


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` entries of `axis`, from `start` on."""
    start, length = as_size(start), as_size(length)
    shape = replaced(x.shape, axis, length)
    if (value := uniform_value(x)) is not None:
        return expand(value, shape)
    if isinstance(start, Node):
        return gather(x, add(mul(iota(length), step), start), axis)
    if start == 0 and step == 1:
        if shape == x.shape:
            return x
        # Bounds flow backward: who takes the first few entries needs no more of them made.
        if x.op in (prims.NONZERO, prims.NMS, prims.IOTA) and axis == 0:
            return remake(x, x.inputs, shape)
        if x.op is prims.TOPK and axis == x.attrs["axis"]:
            with at(x.line):  # a view may be read long after the line that ranks
                return remake(x, x.inputs, shape)
        if x.op in (prims.GATHER, prims.GATHER_ELEMENTS) and axis == x.attrs["axis"]:
            source, index = x.inputs
            if x.op is prims.GATHER_ELEMENTS or index.rank == 1:
                return remake(x, [source, narrow(index, axis if index.rank > 1 else 0, 0, length)], shape)
    if x.op is prims.IOTA and isinstance(length, int):
        return add(mul(iota(length), step), start)
    if x.op is prims.SLICE and x.attrs["axis"] == axis:
        start, step = x.attrs["start"] + start * x.attrs["step"], step * x.attrs["step"]
        x = x.inputs[0]
    return make(prims.SLICE, [x], shape, x.dtype, axis=axis, start=start, step=step)


def pick(x: Node, axis: int, index: Size) -> Node:
    """Entry `index` of `axis`, without that axis."""
    return gather(x, sizes.node(index), axis)


def pad(x: Node, before: Sequence[int], shape: Iterable[Size], fill: Operand) -> Node:
    """`x` at the offsets `before` in a larger tensor of `fill`."""
    shape = tuple(shape)
    return x if shape == x.shape else make(prims.PAD, as_nodes([x, fill]), shape, x.dtype, before=tuple(before))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    others = broadcast_shape([replaced(piece.shape, axis, 1) for piece in pieces])
    shape = replaced(others, axis, sizes.total(piece.shape[axis] for piece in pieces))
    return make(prims.CONCAT, pieces, shape, pieces[0].dtype, axis=axis)


def stack(pieces: Sequence[Node], axis: int) -> Node:
    return concat([unsqueeze(piece, axis) for piece in pieces], axis)


def gather(x: Node, index: Node, axis: int) -> Node:
    """Whole slices of `x`: the axes of `index` take the place of `axis`."""
    shape = replaced(x.shape, axis, *index.shape)
    if (value := uniform_value(x)) is not None:
        return expand(value, shape)
    if x.op is prims.IOTA:
        return index
    if index.op is prims.IOTA:
        return narrow(x, axis, 0, index.shape[0])
    if x.op is prims.CONCAT and x.attrs["axis"] == axis and not index.shape and index.is_constant:
        leading = x.inputs[: index.bounds[0] + 1]
        if len(leading) == index.bounds[0] + 1 > 0 and all(
            piece.shape == replaced(x.shape, axis, 1) for piece in leading
        ):
            return reshape(leading[-1], shape)
    if x.shape[axis] == 1:
        return expand(reshape(x, replaced(x.shape, axis, *[1] * index.rank)), shape)
    if x.shape[axis] == 0:  # only an empty index passes the check
        return full(shape, 0, x.dtype)
    return make(prims.GATHER, [x, index], shape, x.dtype, axis=axis)


def gather_elements(x: Node, index: Node, axis: int) -> Node:
    if x.rank == 1 or x.shape[axis] == 0:
        return gather(x, index, 0) if x.rank == 1 else full(index.shape, 0, x.dtype)
    return make(prims.GATHER_ELEMENTS, [x, index], index.shape, x.dtype, axis=axis)


def scatter(x: Node, index: Node, updates: Node, axis: int, kind: str = "set") -> Node:
    """Element by element; `kind` is set, sum, prod, max or min. The last of equal indices is set."""
    if 0 in index.shape or 0 in x.shape:
        return x
    return make(prims.SCATTER, [x, index, updates], x.shape, x.dtype, axis=axis, kind=kind)
