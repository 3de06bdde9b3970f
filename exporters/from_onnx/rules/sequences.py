"""Sequences and optionals, which exist only while the file is read."""

from __future__ import annotations

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Listed, Value, chosen_tensor
from stillgraph.exporters.lowering import shapes
from stillgraph.exporters.lowering.oracle import MAX_VALUES, require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size, scalar

reads("SequenceEmpty SequenceConstruct")(lambda step: Listed.of(step.tensors))
reads("SequenceLength")(lambda step: sizes.node(step.sequence(0).length))
reads("Optional")(lambda step: [step.inputs[0] if step.inputs else None])
reads("OptionalHasElement")(lambda step: scalar(any(x is not None for x in step.inputs), torch.bool))


@reads("OptionalGetElement")
def content(step: Operation) -> Value:
    if step.inputs[0] is None:
        raise ValueError("the optional is empty")
    return step.inputs[0]


def _position(step: Operation, place: int, last: Size) -> Size:
    """Counted from the start. Where none is given, it is `last`."""
    (given,), length = step.sizes(place) or [last], step.sequence(0).length
    position = sizes.choose(sizes.less(given, 0), sizes.add(given, length), given)
    require(ops.both(sizes.less_equal(0, position), sizes.less_equal(position, last)), "a position is out of range")
    return position


def _either(condition: Node, a: Node, b: Node) -> Node:
    return a if a is b else chosen_tensor(condition, a, b)


@reads("SequenceAt")
def item_at(step: Operation) -> Node:
    listed = step.sequence(0)
    position, found = _position(step, 1, sizes.sub(listed.length, 1)), listed.items[-1]
    for place, item in enumerate(() if isinstance(position, int) else listed.items[:-1]):
        found = _either(sizes.equal(position, place), item, found)
    return listed.items[position] if isinstance(position, int) else found


@reads("SequenceInsert")
def inserted(step: Operation) -> Listed:
    listed, new = step.sequence(0), step[1]
    position, items = _position(step, 2, listed.length), listed.items
    if isinstance(position, int):
        return Listed((*items[:position], new, *items[position:]), sizes.add(listed.length, 1))
    moved = [
        _either(sizes.less(at, position), own, _either(sizes.equal(at, position), new, earlier))
        for at, (own, earlier) in enumerate(zip((*items, new), (new, *items), strict=True))
    ]
    return Listed(tuple(moved), sizes.add(listed.length, 1))


@reads("SequenceErase")
def erased(step: Operation) -> Listed:
    listed = step.sequence(0)
    position, pairs = _position(step, 1, sizes.sub(listed.length, 1)), zip(listed.items, listed.items[1:], strict=False)
    if isinstance(position, int):
        return Listed((*listed.items[:position], *listed.items[position + 1 :]), sizes.sub(listed.length, 1))
    moved = (_either(sizes.less(at, position), own, later) for at, (own, later) in enumerate(pairs))
    return Listed(tuple(moved), sizes.sub(listed.length, 1))


def joined(items: list[Node], length: Size, axis: int) -> Node:
    """The first `length` of the items, end to end."""
    present = [sizes.less(place, length) for place in range(len(items))]
    first = next((x for x in items if x.is_static), items[0])
    if all(x.shape[axis] == first.shape[axis] for x in items) and isinstance(first.shape[axis], int):
        blank = ops.full(first.shape, 0, first.dtype)
        whole = shapes.cat([_either(holds, x, blank) for holds, x in zip(present, items, strict=True)], axis)
        return ops.narrow(whole, axis, 0, sizes.mul(sizes.minimum(length, len(items)), first.shape[axis]))
    nothing = ops.full(ops.replaced(first.shape, axis, 0), 0, first.dtype)
    return shapes.cat([_either(holds, x, nothing) for holds, x in zip(present, items, strict=True)], axis)


@reads("ConcatFromSequence")
def concatenated(step: Operation) -> Node:
    listed, is_stacked = step.sequence(0), step.attr("new_axis")
    require(sizes.less(0, listed.length), "the sequence to join is empty")
    axis = step.axis(listed.items[0].rank + is_stacked)
    return joined([ops.unsqueeze(x, axis) if is_stacked else x for x in listed.items], listed.length, axis)


def _places(count: Size) -> range:
    if not isinstance(count, int) and sizes.high(count) > MAX_VALUES:
        raise Unsupported(f"The data decides the number of these pieces, and it may be above {MAX_VALUES}.")
    return range(sizes.high(count))


def _by_lengths(step: Operation, x: Node, axis: int, lengths: Node) -> Listed:
    """The data decides how many lengths there are."""
    lengths, places = ops.cast(lengths, torch.int64), _places(lengths.shape[0])
    all_lengths = step.reader.entries.of(ops.pad(lengths, [0], [len(places)], 0))
    return Listed(tuple(shapes.split_with_sizes(x, all_lengths, axis)), lengths.shape[0])


@reads("SplitToSequence")
def pieces(step: Operation) -> Listed:
    x, axis, given = step[0], step.axis(), step.optional(1)
    if given is not None and not given.is_static:
        return _by_lengths(step, x, axis, given)
    lengths = step.sizes(1)
    if lengths is not None and step[1].shape:
        return Listed.of(shapes.split_with_sizes(x, lengths, axis))
    (each,) = lengths or [1]
    require(sizes.less(0, each), "a split into pieces of no size")
    count = sizes.floor_div(sizes.add(x.shape[axis], sizes.sub(each, 1)), each)
    count = sizes.minimum(count, x.shape[axis])
    places = _places(count)
    if lengths is None:
        rows = [ops.pick(x, axis, place) for place in places]
        return Listed(tuple(ops.unsqueeze(row, axis) if step.attr("keepdims") else row for row in rows), count)
    return Listed(
        tuple(shapes.slice_(x, axis, sizes.mul(each, at), sizes.mul(each, at + 1), 1) for at in places), count
    )


@reads("SequenceMap")
def mapped(step: Operation) -> list[Value]:
    length, body = step.sequence(0).length, step.attr("body")
    if not isinstance(length, int):
        raise Unsupported("This maps over a sequence whose length depends on the data.")
    calls = ([x.items[at] if isinstance(x, Listed) else x for x in step.inputs] for at in range(length))
    results = [step.reader.run(body, inputs, step.scope) for inputs in calls]
    return [Listed.of(result[at] for result in results) for at in range(len(body.outputs))]
