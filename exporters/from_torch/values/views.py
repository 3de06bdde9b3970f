"""Views and in-place writes, on a graph that has neither.

A `Storage` holds the latest value of some memory. A view is a chain of reshapes, permutations,
slices and gathers that starts at a `hole` node: reading applies the chain to the storage's value,
and writing undoes it step by step.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Literal, TypeAlias

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering.indexing import put_rows, put_slice
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant, make

Layout: TypeAlias = "tuple[int, ...] | Literal['unknown'] | None"
"""The axes from outermost to innermost in eager's memory; None if they are in order."""


class Storage:
    """The memory of a tensor and its views, as the node that it holds now."""

    def __init__(self, value: Node, layout: Layout = None) -> None:
        self.value, self.layout = value, layout
        self.was_written = False
        self.origin: Hashable = None  # of memory that was there before the run
        self.is_overlapped = False  # by another storage, which would miss a write
        self.is_read_only = False  # a copy was made of it so that paths can join, or it is such a copy
        self.mirror: torch.Tensor | None = None  # has the value, and NumPy may write to it
        self.before_write: Callable[[], None] | None = None  # of a copy that serves only while it is read
        # Copies that eager does not make when the condition holds, so that it would write to both.
        self._twins: list[tuple[weakref.ref[Storage], Node]] = []

    @property
    def is_private(self) -> bool:
        return self.origin is None and not self.is_overlapped and not self.before_write

    def current(self) -> Node:
        if self.mirror is not None:
            self.value = constant(self.mirror.clone())
        return self.value

    def replace(self, value: Node) -> None:
        self.value, self.mirror = value, None

    def pair_with(self, copy: Storage, shared: Node) -> None:
        """Also with its own twins, which may outlive it."""
        for twin, condition in [(self, shared), *((twin, ops.both(own, shared)) for twin, own in self.living_twins())]:
            if twin is not copy:  # new lists, since a checkpoint may hold the old ones
                twin._twins = [*twin._twins, (weakref.ref(copy), condition)]
                copy._twins = [*copy._twins, (weakref.ref(twin), condition)]

    def living_twins(self) -> list[tuple[Storage, Node]]:
        return [(twin, shared) for reference, shared in self._twins if (twin := reference()) is not None]

    def write(self, view: Node, value: Node) -> None:
        if self.before_write:
            self.before_write()
        if self.is_overlapped or self.is_read_only:
            raise Unsupported(
                "This tensor shares its memory with another one, and the model writes to it.",
                "Give each its own with clone(), or take the view where it is used.",
            )
        for _, shared in self.living_twins():
            if shared.is_constant and shared.bounds[0]:
                raise Unsupported(
                    "This writes to a tensor that eager may hold as a view of another, where the export has a copy.",
                    "Make it a copy with clone(), or a view of a contiguous() tensor.",
                )
            require(ops.invert(shared), "at this size eager writes through a view, where it else has a copy")
        self.replace(_written(steps_of(view), self.current(), value))
        self.was_written = True


class View:
    """What a stand-in stands for."""

    def __init__(self, memory: Storage, chain: Node) -> None:
        self.memory, self.chain = memory, chain
        self._read: tuple[Node, Node] | None = None

    @property
    def node(self) -> Node:
        value = self.memory.current()
        if self._read is None or self._read[0] is not value:
            self._read = value, read(self.chain, value)
        return self._read[1]


def hole(storage: Storage) -> Node:
    return make(prims.HOLE, [], storage.value.shape, storage.value.dtype, layout=storage.layout)


def steps_of(view: Node) -> list[Node] | None:
    """The steps from the hole on; None for an empty view, which has become a constant."""
    steps = []
    while view.op is not prims.HOLE:
        if not view.inputs:
            return None
        steps.append(view)
        view = view.inputs[0]
    return steps[::-1]


def _step(step: Node, x: Node) -> Node:
    attrs = step.attrs
    if step.op is prims.PERMUTE:
        return ops.permute(x, attrs["axes"])
    if step.op is prims.SLICE:
        return ops.narrow(x, attrs["axis"], attrs["start"], step.shape[attrs["axis"]], attrs["step"])
    if step.op is prims.GATHER:
        return ops.gather(x, step.inputs[1], attrs["axis"])
    return ops.expand(x, step.shape) if step.op is prims.EXPAND else ops.reshape(x, step.shape)


def read(view: Node, value: Node) -> Node:
    steps = steps_of(view)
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
    if step.op is prims.PERMUTE:
        return ops.permute(value, sorted(range(base.rank), key=attrs["axes"].__getitem__))
    if step.op is prims.SLICE:
        return put_slice(base, value, attrs["axis"], attrs["start"], attrs["step"])
    if step.op is prims.GATHER:
        axis, index = attrs["axis"], step.inputs[1]
        if not index.shape:
            return put_slice(base, ops.unsqueeze(value, axis), axis, index, 1)
        rows = ops.reshape(value, ops.replaced(base.shape, axis, sizes.product(index.shape)))
        return put_rows(base, ops.flatten(index), rows, axis)
    if step.op is prims.EXPAND:  # eager allows a write only where the entries were not really repeated
        for axis, size in enumerate((1,) * (value.rank - base.rank) + base.shape):
            if size == 1 and value.shape[axis] != 1:
                written = sizes.less(0, value.shape[axis])
                first = ops.gather(value, ops.full([1], 0, torch.int64), axis)
                require(sizes.less_equal(value.shape[axis], 1), "a write to an expanded tensor")
                value = ops.where(written, first, base)
    return ops.reshape(value, base.shape)


def is_plain(view: Node, storage: Storage) -> bool:
    """Whether it is all of a contiguous storage, in that order."""
    steps = steps_of(view)
    return steps is None or (storage.layout is None and all(step.op is prims.RESHAPE for step in steps))


def is_whole(view: Node, storage: Storage) -> bool:
    return view.op is prims.HOLE or is_plain(view, storage)


def are_apart(a: Node, b: Node) -> bool:
    """Whether two views of one storage plainly have no entry in common."""
    first, second = _spans(a), _spans(b)
    return any(set(first[axis]).isdisjoint(second[axis]) for axis in first.keys() & second.keys())


def _spans(view: Node) -> dict[int, range]:
    """For those axes of the storage where it is known, the indices that the view stays within."""
    steps = steps_of(view)
    if not steps:
        return {}
    whole = steps[0].inputs[0]
    spans = {axis: range(size) for axis, size in enumerate(whole.shape) if isinstance(size, int)}
    axes: list[int | None] = [axis if axis in spans else None for axis in range(whole.rank)]
    for step in steps:
        axis = step.attrs.get("axis", 0)
        own = axes[axis] if axes else None
        if step.op is prims.PERMUTE:
            axes = [axes[index] for index in step.attrs["axes"]]
        elif step.op is prims.SLICE and own is not None:
            spans[own] = spans[own][step.attrs["start"] :: step.attrs["step"]][: sizes.high(step.shape[axis])]
        elif step.op is prims.GATHER:
            if own is not None:
                spans[own] = spans[own][max(step.inputs[1].bounds[0], 0) : step.inputs[1].bounds[1] + 1]
            axes[axis : axis + 1] = [None] * step.inputs[1].rank
        elif step.op is not prims.SLICE:
            break
    return spans
