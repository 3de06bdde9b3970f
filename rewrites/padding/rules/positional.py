"""Operators that move entries, whose places depend on the counts.

Before: `cat([a, b])`. After: all slots end to end, then a gather that closes the gap after `a`.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape
from stillgraph.rewrites.padding.padder import Padder, fit, rule


def gather_safely(data: Node, index: Node, axis: int) -> Node:
    return ops.gather(data, ops.clamp_index(index, data.dims[axis] - 1), axis)


@rule(prims.IOTA)
def _iota(p: Padder, node: Node) -> Node:
    return ops.iota(p.capacity(node.shape[0]))


@rule(prims.SLICE)
def _slice(p: Padder, node: Node) -> Node:
    data, axis, start, step = p[node.inputs[0]], node.attrs["axis"], node.attrs["start"], node.attrs["step"]
    length = p.capacity(node.shape[axis])
    extents = list(data.dims)
    extents[axis] = max(extents[axis], start + (length - 1) * step + 1)
    return ops.narrow(fit(data, extents), axis, start, length, step)


@rule(prims.PAD)
def _pad(p: Padder, node: Node) -> Node:
    (x, fill), before = node.inputs, node.attrs["before"]
    data = p.filled(x, p[fill], [axis for axis in range(x.rank) if x.shape[axis] != node.shape[axis]])
    room = zip(p.extents(node), before, data.dims, strict=True)
    return ops.pad(data, before, [max(extent, start + own) for extent, start, own in room], p[fill])


@rule(prims.GATHER)
def _gather(p: Padder, node: Node) -> Node:
    return gather_safely(p[node.inputs[0]], p[node.inputs[1]], node.attrs["axis"])


@rule(prims.GATHER_ELEMENTS)
def _gather_elements(p: Padder, node: Node) -> Node:
    data, index, axis = p[node.inputs[0]], p[node.inputs[1]], node.attrs["axis"]
    data = fit(data, [*index.dims[:axis], data.dims[axis], *index.dims[axis + 1 :]])
    return ops.gather_elements(data, ops.clamp_index(index, data.dims[axis] - 1), axis)


@rule(prims.CONCAT)
def _concat(p: Padder, node: Node) -> Node:
    axis, extents = node.attrs["axis"], p.extents(node)
    pieces = [fit(p[x], [*extents[:axis], p[x].dims[axis], *extents[axis + 1 :]]) for x in node.inputs]
    joined = ops.concat(pieces, axis)
    if all(isinstance(x.shape[axis], int) for x in node.inputs[:-1]):
        return joined
    lengths = [sizes.node(p.size(x.shape[axis])) for x in node.inputs[:-1]]
    slots = ops.stack([sizes.node(piece.dims[axis]) for piece in pieces[:-1]], 0)
    real = ops.stack(lengths, 0)
    ends = ops.cumsum(real, 0) if len(lengths) > 1 else real
    places = ops.iota(extents[axis])
    passed = ops.cast(ops.le(ends, ops.unsqueeze(places, 1)), places.dtype)
    gaps = ops.reduce(ops.mul(passed, ops.sub(slots, real)), "sum", [1])
    return gather_safely(joined, ops.add(places, gaps), axis)


def _packed(shape: Shape) -> bool:
    """Whether the real entries come first once these axes are flattened."""
    return all(isinstance(size, int) for size in [size for size in shape if size != 1][1:])


def _common(a: Shape, b: Shape) -> int:
    return next((i for i, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), min(len(a), len(b)))


@rule(prims.RESHAPE)
def _reshape(p: Padder, node: Node) -> Node:
    x, data, extents = node.inputs[0], p[node.inputs[0]], p.extents(node)
    if x.is_static and node.is_static:
        return ops.reshape(data, extents)
    if [size for size in x.shape if size != 1] == [size for size in node.shape if size != 1]:
        return ops.reshape(data, extents)
    head = _common(x.shape, node.shape)
    tail = _common(x.shape[head:][::-1], node.shape[head:][::-1])
    old, new = x.shape[head : x.rank - tail], node.shape[head : node.rank - tail]
    before, after = extents[:head], extents[node.rank - tail :]
    flat = ops.reshape(data, (*before, math.prod(map(p.capacity, old)), *after))
    if _packed(old) and _packed(new):
        return ops.reshape(fit(flat, (*before, math.prod(map(p.capacity, new)), *after)), extents)
    return ops.reshape(gather_safely(flat, _source_slots(p, old, new), head), extents)


def _source_slots(p: Padder, old: Shape, new: Shape) -> Node:
    """For each slot of the shape `new`, the flat slot of `old` with the same place among the real entries."""
    place = sizes.node(0)
    for axis, size in enumerate(new):
        coordinate = ops.along(ops.iota(p.capacity(size)), axis, len(new))
        place = ops.add(ops.mul(place, sizes.node(p.size(size))), coordinate) if axis else coordinate
    place = ops.flatten(place)
    if _packed(old):
        return place
    slot, stride = sizes.node(0), 1
    for size in reversed(old[1:]):
        real = sizes.node(sizes.maximum(p.size(size), 1))
        slot = ops.add(slot, ops.mul(ops.mod(place, real), stride))
        place, stride = ops.div(place, real), stride * p.capacity(size)
    return ops.add(slot, ops.mul(place, stride))
