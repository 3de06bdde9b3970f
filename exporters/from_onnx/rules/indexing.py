"""Reads and writes by index."""

from __future__ import annotations

import torch

from stillgraph.exporters.from_onnx.reading import idioms
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.rules.shapes import column
from stillgraph.exporters.lowering import indexing
from stillgraph.exporters.lowering.common import Decline, as_extent, checked_index, fixed
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node

_COMBINING = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@reads("Gather")
def gather(step: Operation) -> Node:
    x, axis = step[0], step.axis()
    index = checked_index(step[1], x.shape[axis])
    if index.is_constant and index.value.numel() == 1 and not x.is_float:
        return ops.reshape(column(x, axis, index.bounds[0]), ops.replaced(x.shape, axis, *index.shape))
    if index.rank > 1 and sum(size != 1 for size in index.shape) == 1:  # the passes know lists as vectors
        return ops.reshape(ops.gather(x, ops.flatten(index), axis), ops.replaced(x.shape, axis, *index.shape))
    return ops.gather(x, index, axis)


@reads("GatherElements")
def gather_elements(step: Operation) -> Node:
    return indexing.gather(step[0], step.axis(), checked_index(step[1], step[0].shape[step.axis()]))


@reads("ScatterElements Scatter")
def scatter_elements(step: Operation) -> Node:
    index, kind = checked_index(step[1], step[0].shape[step.axis()]), _COMBINING[step.attr("reduction", "none")]
    if kind is None and not step.axis() and (pooled := idioms.pooled_by_level(*step.tensors)):
        return pooled
    return indexing.scatter(step[0], step.axis(), index, step[2], reduce=kind)


def _coordinates(step: Operation, spanned: tuple[object, ...]) -> list[Node | None]:
    """One index for each axis, or the mask whose true entries they are."""
    rows = step[1]
    columns = tuple(column(rows, rows.rank - 1, at) for at in range(fixed(rows.shape[-1:])[0]))
    mask = step.reader.masks.get(columns)
    return [mask] if mask is not None and mask.shape == spanned[: len(columns)] else list(columns)


@reads("GatherND")
def gather_rows(step: Operation) -> Node:
    x, rows, batch_axes = step[0], step[1], step.attr("batch_dims", 0)
    items = [ops.along(ops.iota(rows.shape[axis]), axis, rows.rank - 1) for axis in range(batch_axes)]
    return indexing.index(x, [*items, *_coordinates(step, x.shape[batch_axes:])])


@reads("ScatterND")
def scatter_rows(step: Operation) -> Node:
    x, kind, updates = step[0], _COMBINING[step.attr("reduction", "none")], step[2]
    if kind in (None, "sum"):
        return indexing.index_put(x, _coordinates(step, x.shape), updates, accumulate=kind == "sum")
    places = indexing.index(ops.reshape(ops.iota(sizes.product(x.shape)), x.shape), _coordinates(step, x.shape))
    return ops.reshape(
        indexing.scatter(ops.flatten(x), 0, ops.flatten(places), ops.flatten(updates), reduce=kind), x.shape
    )


@reads("OneHot")
def one_hot(step: Operation) -> Node:
    if step.version < 11 and step[0].bounds[0] < 0 if not step[0].is_float else False:
        raise Decline
    depth = as_extent(step.reader.entries.of(ops.cast(step[1], torch.int64))[0])
    index, axis = ops.cast(step[0], torch.int64), step.axis(step[0].rank + 1)
    index = ops.where(ops.lt(index, 0), ops.add(index, sizes.node(depth)), index)
    is_on = ops.eq(ops.unsqueeze(index, axis), ops.along(ops.iota(depth), axis, index.rank + 1))
    return ops.where(is_on, ops.pick(step[2], 0, 1), ops.pick(step[2], 0, 0))
