"""Strides and `as_strided`, which address the memory behind a tensor and not its entries."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_torch.values import layouts, views
from stillgraph.exporters.from_torch.values.views import View
from stillgraph.exporters.lowering.common import as_extent
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size


def strides_of(view: View) -> list[Size] | None:
    """Where its entries lie without gaps, in any order of the axes."""
    shape, order = view.chain.shape, range(view.chain.rank - 1, -1, -1)
    if views.is_plain(view.chain, view.memory):
        return [sizes.product(sizes.maximum(size, 1) for size in shape[axis + 1 :]) for axis in order[::-1]]
    if view.memory.layout == "unknown":
        return None
    shadow, known, total = layouts.shadow(view), dict[int, Size]({1: 1}), 1
    for axis in sorted(order, key=lambda axis: shadow.stride(axis)):
        if shadow.shape[axis] != 1:
            if shadow.stride(axis) != total:
                return None
            known[total * shadow.shape[axis]] = sizes.mul(known[total], sizes.maximum(shape[axis], 1))
            total *= shadow.shape[axis]
    return [known[step] for step in shadow.stride()] if set(shadow.stride()) <= known.keys() else None


def as_strided(view: View, size: Sequence[Size], stride: Sequence[Size], offset: Size | None = None) -> Node:
    """The chain of the new view, which starts at the same storage."""
    memory = view.memory
    keeps_shape = offset is None and not view.chain.is_static and tuple(size) == view.chain.shape
    own = strides_of(view) if keeps_shape else None
    if own and all(length == 1 or old == new for length, old, new in zip(size, own, stride, strict=True)):
        return view.chain
    if memory.layout == "unknown" or not (memory.value.is_static and view.chain.is_static):
        raise Unsupported(
            "as_strided needs to know where eager has each entry in memory, and that may depend on the data here.",
            "Use unfold() or indexing, or give it a clone(memory_format=torch.contiguous_format) of fixed size.",
        )
    order = memory.layout or range(memory.value.rank)
    in_memory = ops.permute(views.hole(memory), order)
    total = sizes.product(in_memory.shape)
    if offset is None:
        numbered = ops.reshape(ops.iota(total), in_memory.shape)
        offset = _first(views.read(view.chain, ops.permute(numbered, sorted(range(len(order)), key=order.__getitem__))))
    indices, last = sizes.node(offset), offset
    for axis, (length, step) in enumerate(zip(size, stride, strict=True)):
        indices = ops.add(indices, ops.along(ops.mul(ops.iota(as_extent(length)), sizes.node(step)), axis, len(size)))
        last = sizes.add(last, sizes.mul(sizes.sub(length, 1), step))
    is_empty = sizes.equal(sizes.product(size), 0)
    require(ops.either(is_empty, sizes.less(last, total)), "as_strided reaches past the tensor's memory", "range")
    return ops.gather(ops.flatten(in_memory), indices, 0)


def _first(numbered: Node) -> Node:
    if 0 in numbered.shape:
        return ops.full((), 0, torch.int64)
    while numbered.shape:
        numbered = ops.pick(numbered, 0, 0)
    return numbered
