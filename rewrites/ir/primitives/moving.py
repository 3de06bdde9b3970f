"""Primitives that move entries."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.primitives.record import (
    Dims,
    Primitive,
    Trait,
    broadcast_rows,
    from_inputs,
    on_next_axis,
    rows_unless_on_axis,
    same_entries,
)
from stillgraph.rewrites.ir.primitives.shapes import (
    KnownShape,
    agree,
    broadcast,
    expect,
    expect_ranks,
    known_shape,
    with_axis,
    within,
)
from stillgraph.rewrites.ir.primitives.types import ANY, INDEX, Types

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node

_ONE_TENSOR, _BY_INDEX = Types((ANY,), ANY), Types((ANY, INDEX), ANY)
_MOVING = Trait.MOVING | Trait.ANY_WIDTH


def _expand_shape(node: Node) -> KnownShape:
    return broadcast(known_shape(node.inputs[0]), known_shape(node))


EXPAND = Primitive(
    "expand",
    "Repeats axes of size 1",
    _ONE_TENSOR,
    _expand_shape,
    lambda shape, x: x.expand(shape),
    traits=_MOVING | Trait.MONOTONIC,
    bounds=same_entries,
    rows=broadcast_rows,
)


def _reshape_shape(node: Node) -> KnownShape:
    x = node.inputs[0]
    if x.is_static and node.is_static:
        expect(math.prod(x.dims) == math.prod(node.dims), "the number of entries changes")
    return known_shape(node)


RESHAPE = Primitive(
    "reshape",
    "The same entries in another shape",
    _ONE_TENSOR,
    _reshape_shape,
    lambda shape, x: x.reshape(shape),
    traits=_MOVING | Trait.MONOTONIC,
    bounds=same_entries,
    rows=lambda node: [0] if node.inputs[0].shape[:1] == node.shape[:1] else None,
)


def _permute_shape(node: Node) -> KnownShape:
    x, axes = node.inputs[0], node.attrs["axes"]
    expect(sorted(axes) == list(range(x.rank)), "the axes are no order of the input's")
    return tuple(known_shape(x)[axis] for axis in axes)


PERMUTE = Primitive(
    "permute",
    "The axes in another order",
    _ONE_TENSOR,
    _permute_shape,
    lambda shape, x, axes: x.permute(axes),
    ("axes",),
    _MOVING | Trait.MONOTONIC,
    bounds=same_entries,
    rows=lambda node: [0] if node.attrs["axes"][0] == 0 else None,
    batched=lambda node: {"axes": (0, *(axis + 1 for axis in node.attrs["axes"]))},
)


def _slice_shape(node: Node) -> KnownShape:
    x, axis, start, step = node.inputs[0], node.attrs["axis"], node.attrs["start"], node.attrs["step"]
    shape = with_axis(x, axis, *known_shape(node)[axis : axis + 1])
    if length := shape[axis]:
        expect(
            start >= 0 and within((start + (length - 1) * step + 1,), (known_shape(x)[axis],)), "it ends past the input"
        )
    return shape


def _slice(shape: Dims, x: Tensor, axis: int, start: int, step: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, start + shape[axis] * step, step),)]


SLICE = Primitive(
    "slice",
    "Evenly spaced entries of an axis",
    _ONE_TENSOR,
    _slice_shape,
    _slice,
    ("axis", "start", "step"),
    _MOVING | Trait.MONOTONIC,
    bounds=same_entries,
    rows=rows_unless_on_axis,
    batched=on_next_axis,
)


def _pad_shape(node: Node) -> KnownShape:
    x, before = node.inputs[0], node.attrs["before"]
    expect_ranks(node, len(before), 0)
    ends = tuple(None if size is None else start + size for start, size in zip(before, known_shape(x), strict=True))
    expect(min(before, default=0) >= 0 and within(ends, known_shape(node)), "the input does not fit inside")
    return known_shape(node)


def _pad(shape: Dims, x: Tensor, fill: Tensor, before: tuple[int, ...]) -> Tensor:
    result = fill.expand(shape).clone()
    result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return result


PAD = Primitive(
    "pad",
    "A tensor inside a larger one of one value",
    Types((ANY, ANY), ANY),
    _pad_shape,
    _pad,
    ("before",),
    Trait.ANY_WIDTH,
    bounds=from_inputs(bounds.union),
)


def _concat_shape(node: Node) -> KnownShape:
    first, axis = node.inputs[0], node.attrs["axis"]
    expect(all(agree(with_axis(x, axis), with_axis(first, axis)) for x in node.inputs), "the other axes differ")
    lengths = [known_shape(x)[axis] for x in node.inputs]
    return with_axis(first, axis, None if None in lengths else sum(filter(None, lengths)))


CONCAT = Primitive(
    "concat",
    "Tensors end to end",
    Types((ANY,), ANY, repeated=ANY),
    _concat_shape,
    lambda shape, *pieces, axis: torch.cat(pieces, axis),
    ("axis",),
    Trait.ANY_WIDTH | Trait.MONOTONIC,
    bounds=from_inputs(bounds.union),
    rows=lambda node: list(range(len(node.inputs))) if node.attrs["axis"] != 0 else None,
    batched=on_next_axis,
)


def _gather(shape: Dims, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """An index out of range gives any entry, so that a caller can read first and mask afterwards."""
    if x.shape[axis] == 0:
        return x.new_zeros(shape)
    return x.index_select(axis, index.flatten().clamp(0, x.shape[axis] - 1)).reshape(shape)


GATHER = Primitive(
    "gather",
    "Whole slices, by index",
    _BY_INDEX,
    lambda node: with_axis(node.inputs[0], node.attrs["axis"], *known_shape(node.inputs[1])),
    _gather,
    ("axis",),
    _MOVING,
    bounds=same_entries,
    rows=rows_unless_on_axis,
    index_input=1,
)


def _gather_elements_shape(node: Node) -> KnownShape:
    (x, index, *_), axis = node.inputs, node.attrs["axis"]
    expect(within(with_axis(index, axis), with_axis(x, axis)), "the index is larger than the tensor")
    return known_shape(index)


GATHER_ELEMENTS = Primitive(
    "gather_elements",
    "Single entries, by index along an axis",
    _BY_INDEX,
    _gather_elements_shape,
    lambda shape, x, index, axis: x.gather(axis, index),
    ("axis",),
    _MOVING,
    bounds=same_entries,
    batched=on_next_axis,
    index_input=1,
)


def _scatter_shape(node: Node) -> KnownShape:
    expect(within(_gather_elements_shape(node), known_shape(node.inputs[2])), "there are more indices than updates")
    return known_shape(node.inputs[0])


def _scatter(shape: Dims, x: Tensor, index: Tensor, updates: Tensor, axis: int, kind: str) -> Tensor:
    if kind == "set":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, {"max": "amax", "min": "amin"}.get(kind, kind))


def _scatter_bounds(node: Node) -> Range | None:
    x, _, updates = node.inputs
    return bounds.union(x.bounds, updates.bounds) if node.attrs["kind"] in ("set", "max", "min") else None


SCATTER = Primitive(
    "scatter",
    "Sets or combines single entries, by index",
    Types((ANY, INDEX, ANY), ANY),
    _scatter_shape,
    _scatter,
    ("axis", "kind"),
    Trait.ANY_WIDTH,
    bounds=_scatter_bounds,
    batched=on_next_axis,
    index_input=1,
)
