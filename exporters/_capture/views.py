"""Views and in-place writes, on a graph that has neither.

A `Storage` holds the latest value of some memory. A view is a chain of reshapes, permutations,
slices and gathers that starts at a `hole` node: reading applies the chain to the storage's value,
and writing undoes it step by step.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from stillgraph.exporters._capture.oracle import require
from stillgraph.exporters._lowering.indexing import put_rows
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, Size, as_size, make


class Storage:
    def __init__(self, value: Node, layout: tuple[int, ...] | None = None) -> None:
        self.value = value
        self.was_written = False
        self.layout = layout  # axes from outermost to innermost in eager's memory; None if in order
        # Copies that eager does not make when the condition holds, so that it would write to both.
        self.twins: list[tuple[weakref.ref[Storage], Node]] = []

    def write(self, view: Node, value: Node) -> None:
        for twin, shared in self.twins:
            if twin() is not None:
                require(ops.invert(shared), "at this size eager writes through a view, where it else has a copy")
        self.value, self.was_written = _written(_chain(view), self.value, value), True


def hole(storage: Storage) -> Node:
    return make("hole", [], storage.value.shape, storage.value.dtype, layout=storage.layout)


def _chain(view: Node) -> list[Node] | None:
    """The steps from the hole on; None for an empty view, which has become a constant."""
    steps = []
    while view.op != "hole":
        if not view.inputs:
            return None
        steps.append(view)
        view = view.inputs[0]
    return steps[::-1]


def _step(step: Node, x: Node) -> Node:
    attrs = step.attrs
    if step.op == "permute":
        return ops.permute(x, attrs["axes"])
    if step.op == "slice":
        return ops.narrow(x, attrs["axis"], attrs["start"], step.shape[attrs["axis"]], attrs["step"])
    if step.op == "gather":
        return ops.gather(x, step.inputs[1], attrs["axis"])
    return ops.expand(x, step.shape) if step.op == "expand" else ops.reshape(x, step.shape)


def read(view: Node, value: Node) -> Node:
    steps = _chain(view)
    if steps is None:
        return view
    for step in steps:
        value = _step(step, value)
    return value


def _written(steps: list[Node] | None, base: Node, value: Node) -> Node:
    if not steps:
        return base if steps is None else value
    step, attrs = steps[0], steps[0].attrs
    value = _written(steps[1:], _step(step, base), value)
    if step.op == "permute":
        return ops.permute(value, sorted(range(base.rank), key=attrs["axes"].__getitem__))
    if step.op == "slice":
        return put_slice(base, value, attrs["axis"], attrs["start"], attrs["step"])
    if step.op == "gather":
        axis, index = attrs["axis"], step.inputs[1]
        if not index.shape:
            return put_slice(base, ops.unsqueeze(value, axis), axis, index, 1)
        rows = ops.reshape(value, ops.replaced(base.shape, axis, sizes.product(index.shape)))
        return put_rows(base, ops.flatten(index), rows, axis)
    if step.op == "expand":  # eager allows a write only where the entries were not really repeated
        for axis, size in enumerate((1,) * (value.rank - base.rank) + base.shape):
            if size == 1 and value.shape[axis] != 1:
                written = sizes.less(0, value.shape[axis])
                first = ops.gather(value, ops.full([1], 0, torch.int64), axis)
                require(sizes.less_equal(value.shape[axis], 1), "a write to an expanded tensor")
                value = ops.where(written, first, base)
    return ops.reshape(value, base.shape)


def put_slice(base: Node, value: Node, axis: int, start: Size, step: int) -> Node:
    start, length, total = as_size(start), value.shape[axis], base.shape[axis]
    if isinstance(start, int) and isinstance(length, int) and isinstance(total, int) and step == 1:
        after = ops.narrow(base, axis, start + length, total - start - length)
        return ops.concat([ops.narrow(base, axis, 0, start), value, after], axis)
    offset = ops.sub(ops.iota(total), sizes.node(start))
    place = ops.div(ops.maximum(offset, 0), step)
    inside = ops.both(ops.le(0, offset), ops.lt(place, sizes.node(length)))
    if step > 1:
        inside = ops.both(inside, ops.eq(ops.mod(offset, step), 0))
    return ops.where(ops.along(inside, axis, base.rank), ops.gather(value, place, axis), base)


def stand_in(shape: Sequence[Size]) -> list[int]:
    """Sizes for a large input, at which eager's strides are worked out."""
    return [size if isinstance(size, int) else max(min(sizes.high(size), 1 << 12), 2) for size in shape]


def is_plain(view: Node, storage: Storage) -> bool:
    return storage.layout is None and all(step.op == "reshape" for step in _chain(view) or ())


def shadow(view: Node, storage: Storage) -> torch.Tensor:
    """A tensor without data that has eager's strides for this view."""
    extents = stand_in(storage.value.shape)
    tensor = torch.empty_permuted(extents, storage.layout or tuple(range(len(extents))), device="meta")
    for step in _chain(view) or ():
        attrs, extents = step.attrs, stand_in(step.shape)
        strides = list(tensor.stride())
        if step.op == "permute":
            strides = [strides[axis] for axis in attrs["axes"]]
        elif step.op == "slice":
            strides[attrs["axis"]] *= attrs["step"]
        elif step.op == "gather":
            strides[attrs["axis"] : attrs["axis"] + 1] = [strides[attrs["axis"]]] * step.inputs[1].rank
        elif step.op == "expand":
            strides = [0] * (step.rank - tensor.dim()) + [
                s * (n != 1) for s, n in zip(strides, tensor.shape, strict=True)
            ]
        else:
            viewed = viewed_as(tensor, extents)
            strides = list((torch.empty(extents, device="meta") if viewed is None else viewed).stride())
        tensor = torch.empty_strided(extents, strides, device="meta")
    return tensor


def viewed_as(tensor: torch.Tensor, extents: list[int]) -> torch.Tensor | None:
    """`tensor.view(extents)`, or None where `reshape` would copy."""
    longest = max(range(len(extents)), key=extents.__getitem__, default=0)
    for attempt in (extents, [*extents[:longest], -1, *extents[longest + 1 :]]):
        try:
            return torch.empty_strided(extents, tensor.view(attempt).stride(), device="meta")
        except (RuntimeError, ValueError):
            continue
    return None
