"""Primitives that read across an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.primitives.record import (
    Dims,
    Primitive,
    Trait,
    on_next_axis,
    places_in_first_input,
    rows_unless_on_axis,
)
from stillgraph.rewrites.ir.primitives.shapes import (
    KnownShape,
    agree,
    as_first_input,
    expect,
    known_shape,
    with_axis,
    within,
)
from stillgraph.rewrites.ir.primitives.types import ANY, BOOL, FLOAT, INT64, NUMBER, Types

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node


def _sum_bounds(node: Node, axes: Sequence[int]) -> Range:
    x = node.inputs[0]
    return bounds.times(x.bounds, (0, math.prod(bounds.of(x.shape[axis])[1] for axis in axes)))


def _reduce_shape(node: Node) -> KnownShape:
    x, axes, keep = node.inputs[0], node.attrs["axes"], node.attrs["keep"]
    expect(set(axes) <= set(range(x.rank)), "the input has no such axis")
    return tuple(1 if axis in axes else size for axis, size in enumerate(known_shape(x)) if keep or axis not in axes)


def identity_of(kind: str, dtype: torch.dtype) -> float:
    """What a reduction makes of no entries."""
    if kind in ("max", "min"):
        low, high = (-torch.inf, torch.inf) if dtype.is_floating_point else bounds.of_dtype(dtype)
        return low if kind == "max" else high
    return 1 if kind == "prod" else 0


def _reduce(shape: Dims, x: Tensor, kind: str, axes: tuple[int, ...], keep: bool) -> Tensor:
    if kind in ("max", "min") and not x.numel():
        return x.new_full(shape, identity_of(kind, x.dtype))
    for axis in reversed(axes) if kind == "prod" else ():
        x = x.prod(axis, keepdim=True)
    if kind != "prod":
        reduce = {"max": torch.amax, "min": torch.amin, "mean": torch.mean}.get(kind, torch.sum)
        x = reduce(x * x if kind == "probe_squares" else x, axes)  # type: ignore[operator]
    return x.reshape(shape)


def _reduce_bounds(node: Node) -> Range | None:
    x, kind, axes = node.inputs[0], node.attrs["kind"], node.attrs["axes"]
    if kind not in ("max", "min"):
        return _sum_bounds(node, axes) if kind == "sum" else None
    if all(bounds.of(x.shape[axis])[0] for axis in axes):
        return x.bounds
    of_no_entries = bounds.of_dtype(x.dtype)[kind == "min"]
    return bounds.union(x.bounds, (of_no_entries, of_no_entries))


REDUCE = Primitive(
    "reduce",
    "Sum, mean, product, maximum, minimum, or a probe for what is not finite",
    Types((ANY,), ANY),
    _reduce_shape,
    _reduce,
    ("kind", "axes", "keep"),
    Trait.REDUCING | Trait.ANY_WIDTH,
    bounds=_reduce_bounds,
    rows=lambda node: None if 0 in node.attrs["axes"] else [0],
    batched=lambda node: {"axes": tuple(axis + 1 for axis in node.attrs["axes"])},
)
ARGMAX = Primitive(
    "argmax",
    "The place of the first best entry",
    Types((ANY,), INT64),
    lambda node: with_axis(node.inputs[0], node.attrs["axis"], 1),
    lambda shape, x, axis, largest: (x.argmax if largest else x.argmin)(axis, keepdim=True),
    ("axis", "largest"),
    Trait.REDUCING | Trait.POSITIONAL,
    bounds=places_in_first_input,
    rows=rows_unless_on_axis,
    batched=on_next_axis,
)
SOFTMAX = Primitive(
    "softmax",
    "Softmax, or its logarithm",
    Types((FLOAT,), FLOAT),
    as_first_input,
    lambda shape, x, axis, log: x.log_softmax(axis) if log else x.softmax(axis),
    ("axis", "log"),
    Trait.REDUCING,
    rows=rows_unless_on_axis,
    batched=on_next_axis,
)
CUMSUM = Primitive(
    "cumsum",
    "Running sums",
    Types((NUMBER,), NUMBER),
    as_first_input,
    lambda shape, x, axis: x.cumsum(axis),
    ("axis",),
    Trait.ANY_WIDTH,
    bounds=lambda node: _sum_bounds(node, [node.attrs["axis"]]),
    batched=on_next_axis,
)


def _topk_shape(node: Node) -> KnownShape:
    (x, *masks), axis = node.inputs, node.attrs["axis"]
    expect(all(x.rank == 1 and agree(known_shape(mask), known_shape(x)) for mask in masks), "the mask does not fit")
    shape = with_axis(x, axis, *known_shape(node)[axis : axis + 1])
    expect(within(shape, known_shape(x)), "k is larger than the axis")
    return shape


def _topk(shape: Dims, x: Tensor, mask: Tensor | None = None, *, axis: int, largest: bool, **_: bool) -> Tensor:
    ranking = x.argsort(dim=axis, descending=largest, stable=True)
    ranking = ranking if mask is None else ranking[mask[ranking]]
    return ranking.narrow(axis, 0, min(shape[axis], ranking.shape[axis]))


TOPK = Primitive(
    "topk",
    "The places of the best entries, among those of a mask",
    Types((ANY,), INT64, optional=BOOL),
    _topk_shape,
    _topk,
    ("axis", "largest", "plain"),
    Trait.REDUCING | Trait.POSITIONAL | Trait.DISTINCT,
    bounds=places_in_first_input,
    batched=on_next_axis,
)
