"""Operators that make tensors from sizes, or rearrange entries."""

from __future__ import annotations

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.entries import vector_of
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value, dtype_of, stored
from stillgraph.exporters.lowering import shapes
from stillgraph.exporters.lowering.common import Decline, as_extent, axis_of, broadcast_shape, expand_to, with_size
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, constant, scalar

_TO_THE_END = 2**31 - 1  # and beyond; runtimes take it so
_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}

reads("Shape")(lambda step: vector_of(list(step[0].shape[step.attr("start") : step.attr("end")])))
reads("Size")(lambda step: sizes.node(sizes.product(step[0].shape)))
reads("Tile")(lambda step: shapes.repeat(step[0], step.sizes(1) or []))


@reads("Constant")
def constant_of(step: Operation) -> Value:
    ((name, attribute),) = step.attributes.items()
    if name == "value":
        return stored(attribute.as_tensor())
    if not name.startswith(("value_int", "value_float")):
        raise Unsupported("This constant holds text or a sparse tensor.")
    return constant(torch.tensor(attribute.value, dtype=torch.int64 if "int" in name else torch.float32))


@reads("ConstantOfShape")
def filled(step: Operation) -> Node:
    value = stored(given) if (given := step.attr("value")) is not None else scalar(0.0, torch.float32)
    if not isinstance(value, Node):
        raise Decline
    return ops.expand(ops.reshape(value, ()), map(as_extent, step.sizes(0) or ()))


@reads("Range")
def arange(step: Operation) -> Node:
    start, end, stride = (ops.reshape(x, ()) for x in step.tensors)
    require(ops.invert(ops.eq(stride, 0)), "a range has the step 0")
    if start.is_float:
        span = ops.div(ops.cast(ops.sub(end, start), torch.float64), ops.cast(stride, torch.float64))
        length = as_size(ops.cast(ops.pointwise(prims.CEIL, span), torch.int64))
    else:
        first, last, gap = (step.reader.entries.of(x)[0] for x in step.tensors)
        length = sizes.mul(sizes.floor_div(sizes.sub(first, last), gap), -1)
    steps = ops.cast(ops.iota(as_extent(sizes.maximum(length, 0))), start.dtype)
    return ops.add(ops.mul(steps, stride), start)


@reads("EyeLike")
def eye(step: Operation) -> Node:
    x = step[0]
    is_on = ops.eq(ops.add(ops.positions(x, 0), step.attr("k")), ops.positions(x, 1))
    return ops.cast(is_on, dtype_of(step.attr("dtype")) if step.attr("dtype") else x.dtype)


@reads("Reshape")
def reshape(step: Operation) -> Node:
    x, shape = step[0], step.sizes(1, "shape") or []
    for axis, size in enumerate([] if step.attr("allowzero") else shape):
        if size == 0:
            shape[axis] = x.shape[axis]
        elif sizes.low(size) <= 0 and size != -1 and axis < x.rank and size != x.shape[axis]:
            is_plain = ops.either(ops.invert(sizes.equal(size, 0)), sizes.equal(x.shape[axis], 0))
            require(is_plain, "a size of 0 in this reshape stands for the input's own", "range")
    return shapes.view(x, shape)


@reads("Flatten")
def flatten(step: Operation) -> Node:
    x, axis = step[0], step.attr("axis")
    return ops.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@reads("Squeeze")
def squeeze(step: Operation) -> Node:
    x, axes = step[0], step.ints(1, "axes")
    for size in () if axes else (size for size in x.shape if isinstance(size, Node)):
        require(ops.invert(sizes.equal(size, 1)), "this squeeze would drop an axis that depends on the data", "range")
    dropped = {axis_of(axis, x.rank) for axis in axes} if axes else {at for at, n in enumerate(x.shape) if n == 1}
    for axis in sorted(dropped, reverse=True):
        x = ops.squeeze(with_size(x, axis, 1, "the axis to squeeze is not 1"), axis)
    return x


@reads("Unsqueeze")
def unsqueeze(step: Operation) -> Node:
    x, axes = step[0], step.ints(1, "axes") or ()
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        x = ops.unsqueeze(x, axis)
    return x


@reads("Transpose")
def transpose(step: Operation) -> Node:
    x, axes = step[0], step.attr("perm") or range(step[0].rank)[::-1]
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return ops.reshape(x, [x.shape[axis] for axis in axes]) if moved == sorted(moved) else ops.permute(x, axes)


@reads("Concat")
def concat(step: Operation) -> Node:
    axis = step.axis(rank := max(x.rank for x in step.tensors))
    return shapes.cat([x for x in step.tensors if x.rank == rank and x.shape[axis] != 0] or step.tensors, axis)


def column(x: Node, axis: int, place: int) -> Node:
    """As `ops.pick`, but it finds the vector that was stacked there, as `NonZero` stacks its coordinates."""
    if x.op is prims.PERMUTE and x.rank == 2:
        return column(x.inputs[0], 1 - axis, place)
    return ops.squeeze(x, axis) if x.shape[axis] == 1 else ops.pick(x, axis, place)


def part(x: Node, axis: int, start: Size, length: Size) -> Node:
    is_stacked = (x.op is prims.PERMUTE and x.inputs[0].op is prims.CONCAT) or x.op is prims.CONCAT
    if is_stacked and not x.is_float and x.rank == 2 and length == 1 and isinstance(start, int):
        return ops.unsqueeze(column(x, axis, start), axis)
    return ops.narrow(x, axis, start, length)


@reads("Split")
def split(step: Operation) -> list[Value]:
    x, axis, count = step[0], step.axis(), len(step.node.outputs)
    total, lengths = x.shape[axis], step.sizes(1, "split")
    if not lengths:
        each = sizes.floor_div(sizes.add(total, count - 1 if step.attr("num_outputs") else 0), count)
        lengths = [*[each] * (count - 1), sizes.sub(total, sizes.mul(each, count - 1)) if step.version >= 18 else each]
    pieces = shapes.split_with_sizes(x, lengths, axis)
    return [part(x, axis, at, 1) for at in range(count)] if set(lengths) == {1} else list(pieces)


def _backward(x: Node, axis: int, start: Size, end: Size, stride: int) -> Node:
    length = x.shape[axis]
    first, last = (
        sizes.choose(sizes.less(n, 0), sizes.add(n, length), n) for n in (start, sizes.maximum(end, -(2**62)))
    )
    first = sizes.minimum(sizes.maximum(first, 0), sizes.sub(length, 1))
    is_open = ops.either(
        *(ops.eq(sizes.node(end), mark) for mark in (_TO_THE_END, 2**63 - 1))
    )  # to onnxruntime, these two
    last = sizes.choose(is_open, -1, sizes.minimum(sizes.maximum(last, -1), length))
    taken = sizes.floor_div(sizes.add(sizes.maximum(sizes.sub(first, last), 0), stride - 1), stride)
    return ops.gather(x, ops.sub(sizes.node(first), ops.mul(ops.iota(sizes.minimum(taken, length)), stride)), axis)


@reads("Slice")
def slice_(step: Operation) -> Node:
    x, starts, ends = step[0], step.sizes(1, "starts") or [], step.sizes(2, "ends") or []
    axes, strides = step.ints(3, "axes") or range(len(starts)), step.ints(4) or [1] * len(starts)
    for dim, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        axis = axis_of(dim, x.rank)
        if stride < 0:
            x = _backward(x, axis, sizes.minimum(start, 2**62), end, -stride)
        elif isinstance(start, int) and end == start + 1 and 0 <= start < sizes.low(x.shape[axis]):
            x = part(x, axis, start, 1)
        else:
            start = max(min(start, 2**62), -(2**62)) if isinstance(start, int) else start
            x = shapes.slice_(x, axis, start, None if sizes.low(end) >= _TO_THE_END else end, stride)
    return x


@reads("Expand")
def expand(step: Operation) -> Node:
    x, listed = step.tensors
    if not listed.is_static and sizes.high(length := listed.shape[0]) <= x.rank:  # what it lacks in front is 1
        padded = ops.concat([ops.full([x.rank], 1, listed.dtype), listed], 0)
        return step.standard("Expand", x, ops.narrow(padded, 0, length, x.rank))
    shape = tuple(map(as_extent, step.sizes(1) or ()))
    whole = broadcast_shape([step[0].shape, shape])
    for asked, size in zip(shape[::-1], whole[::-1], strict=False):
        require(ops.either(sizes.equal(asked, 1), sizes.equal(asked, size)), "sizes do not match")
    return expand_to(step[0], whole)


@reads("Pad")
def pad(step: Operation) -> Node:
    x, pads, mode = step[0], step.sizes(1, "pads") or [], step.attr("mode")
    axes = [axis_of(axis, x.rank) for axis in step.ints(3) or range(x.rank)]
    sides = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(axes)}
    listed = [side for axis in reversed(range(x.rank)) for side in sides.get(axis, (0, 0))]
    if mode == "constant":
        return shapes.constant_pad(x, listed, step.scalar(2) or step.attr("value", 0))
    if x.is_static and not step.reader.is_batched and all(isinstance(side, int) for side in listed):
        raise Decline
    while listed[-2:] == [0, 0]:
        listed = listed[:-2]
    if any(sizes.low(side) < 0 for side in listed):  # onnxruntime cuts first, and pads what is left
        x = shapes.constant_pad(x, [sizes.minimum(side, 0) for side in listed])
        listed = [sizes.maximum(side, 0) for side in listed]
    return ops.squeeze(shapes.edge_pad(ops.unsqueeze(x, 0), listed, _PAD_MODES[mode]), 0) if listed else x


@reads("Trilu")
def triangle(step: Operation) -> Node:
    return shapes.triangle(step[0], (step.sizes(1) or [0])[0], bool(step.attr("upper")))


@reads("DepthToSpace")
def depth_to_space(step: Operation) -> Node:
    (batch, channels, height, width), block = step[0].shape, step.attr("blocksize")
    depth, is_depth_first = sizes.floor_div(channels, block * block), step.attr("mode", "DCR") == "DCR"
    split = shapes.view(
        step[0], (batch, *((block, block, depth) if is_depth_first else (depth, block, block)), height, width)
    )
    moved = ops.permute(split, (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (batch, depth, sizes.mul(height, block), sizes.mul(width, block)))


@reads("SpaceToDepth")
def space_to_depth(step: Operation) -> Node:
    if step.attr("mode", "DCR") != "DCR":
        raise Decline
    (batch, channels, *sides), block = step[0].shape, step.attr("blocksize")
    height, width = (sizes.floor_div(side, block) for side in sides)
    moved = ops.permute(shapes.view(step[0], (batch, channels, height, block, width, block)), (0, 3, 5, 1, 2, 4))
    return ops.reshape(moved, (batch, sizes.mul(channels, block * block), height, width))
