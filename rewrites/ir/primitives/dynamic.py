"""Primitives that make sizes from data, compute with them, or choose by data."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.primitives.record import (
    Dims,
    Primitive,
    Trait,
    from_inputs,
    places_in_first_input,
    same_entries,
)
from stillgraph.rewrites.ir.primitives.shapes import KnownShape, agree, expect, expect_ranks, known_shape, with_axis
from stillgraph.rewrites.ir.primitives.types import ANY, BOOL, FLOAT, INDEX, INT64, INTEGER, OTHER, Types
from stillgraph.rewrites.ir.stages import Stage

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node

# Up to this many boxes, `batched_nms` shifts each class aside and then ignores the classes. That rounds the
# coordinates, and lets a box with negative ones meet another class. We do the same.
T = TypeVar("T")
SHIFTED_BOXES = 1000


def _count_shape(node: Node) -> KnownShape:
    expect_ranks(node, 1)
    return ()


def _up_to_all(node: Node) -> Range:
    return 0, bounds.of(node.inputs[0].shape[0])[1]


COUNT = Primitive(
    "count",
    "How many entries of a vector are true",
    Types((BOOL,), INDEX),
    _count_shape,
    lambda shape, mask, site=None: mask.sum(),
    traits=Trait.REDUCING | Trait.ANY_WIDTH,
    bounds=_up_to_all,
)
NONZERO = Primitive(
    "nonzero",
    "The places at which a vector is true",
    Types((BOOL,), INT64),
    lambda node: (*_count_shape(node), None),
    lambda shape, mask: mask.nonzero()[: shape[0], 0],
    traits=Trait.POSITIONAL | Trait.DISTINCT,
    bounds=places_in_first_input,
    last_stage=Stage.WITHOUT_NMS,
)
FILTERED_INDEX = Primitive(
    "filtered_index",
    "Where true entries stand once the false ones are gone",
    Types((BOOL, INT64), INT64),
    lambda node: (*_count_shape(node), *known_shape(node.inputs[1])),
    lambda shape, mask, places: (mask.cumsum(0) - 1).clamp(min=0)[places],
    bounds=places_in_first_input,
    last_stage=Stage.WITHOUT_NMS,
)


def nms_operands(inputs: Sequence[T], threshold: float | None) -> tuple[Sequence[T], T | float]:
    """The boxes, the scores and any groups; and the threshold, which is the last input if it is no attribute."""
    return (inputs[:-1], inputs[-1]) if threshold is None else (inputs, threshold)


def survivors(*inputs: Tensor, threshold: float | None) -> Tensor:
    rows, overlap = nms_operands(inputs, threshold)
    return greedy_nms(*rows, threshold=float(overlap))


def _nms_count_shape(node: Node) -> KnownShape:
    boxes, *others = map(known_shape, nms_operands(node.inputs, node.attrs["threshold"])[0])
    expect(len(boxes) == 2, "the boxes are no rows")
    expect(all(agree(boxes, (*other, 4)) for other in others), "the boxes, scores and groups differ in number")
    return ()


def greedy_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None = None, *, threshold: float) -> Tensor:
    """torchvision's NMS, or its `batched_nms` on the CPU, best score first."""
    from torchvision.ops import nms

    if boxes.dtype != torch.float64:
        boxes = boxes.float()
    if groups is not None and 0 < len(boxes) <= SHIFTED_BOXES:
        boxes, groups = boxes + groups.to(boxes)[:, None] * (boxes.max() + 1), None
    kept = torch.zeros(len(scores), dtype=torch.bool)
    ranking = scores.argsort(descending=True, stable=True)
    boxes, falling = boxes[ranking], -torch.arange(len(scores), dtype=boxes.dtype)
    groups = torch.zeros_like(scores) if groups is None else groups[ranking]
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[nms(boxes[members], falling[members], threshold)]] = True
    return ranking[kept]


_NMS_TYPES = Types((FLOAT, OTHER), INT64, repeated=OTHER)
NMS = Primitive(
    "nms",
    "The places of the boxes that survive, best first",
    _NMS_TYPES,
    lambda node: (*_nms_count_shape(node), None),
    lambda shape, *inputs, threshold: survivors(*inputs, threshold=threshold)[: shape[0]],
    ("threshold",),
    Trait.POSITIONAL | Trait.DISTINCT,
    bounds=places_in_first_input,
    last_stage=Stage.CAPTURED,
)
NMS_COUNT = Primitive(
    "nms_count",
    "How many boxes survive",
    _NMS_TYPES,
    _nms_count_shape,
    lambda shape, *inputs, threshold: torch.tensor(len(survivors(*inputs, threshold=threshold))),
    ("threshold",),
    bounds=_up_to_all,
    last_stage=Stage.CAPTURED,
)


def _assignment_shape(node: Node) -> KnownShape:
    expect_ranks(node, 2)
    return known_shape(node.inputs[0])[:1]


def _assignment(shape: Dims, costs: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    found = torch.full(shape, -1)
    with contextlib.suppress(ValueError):  # there is none
        rows, columns = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
        found[rows] = columns
    return found


ASSIGNMENT = Primitive(
    "assignment",
    "For each row, its column in SciPy's cheapest assignment, or -1",
    Types((FLOAT,), INT64),
    _assignment_shape,
    _assignment,
    bounds=lambda node: (-1, max(bounds.of(node.inputs[0].shape[1])[1] - 1, -1)),
    last_stage=Stage.CAPTURED,
)


def _of_scalars(node: Node) -> KnownShape:
    expect(not any(x.shape for x in node.inputs), "an input is no scalar")
    return ()


def _polynomial(shape: Dims, *atoms: Tensor, terms: tuple[tuple[int, tuple[int, ...]], ...]) -> Tensor:
    total = 0
    for product, factors in terms:
        for factor in factors:
            product *= int(atoms[factor])
        total += product
    return torch.tensor(total)


def _polynomial_bounds(node: Node) -> Range:
    terms = ((c, [node.inputs[place].bounds for place in factors]) for c, factors in node.attrs["terms"])
    (low, high), (least, most) = bounds.of_terms(terms), bounds.of_dtype(node.dtype)
    return max(low, least), min(high, most)  # Python's integers do not wrap round


POLYNOMIAL = Primitive(
    "polynomial",
    "A sum of products of sizes",
    Types((INTEGER,), INTEGER, repeated=INTEGER),
    _of_scalars,
    _polynomial,
    ("terms",),
    Trait.ANY_WIDTH,
    bounds=_polynomial_bounds,
)
SIZE = Primitive(
    "size",
    "A number from a tensor, used as a size",
    Types((INT64,), INT64),
    _of_scalars,
    lambda shape, x, given=None: x.clamp(min=0),
    bounds=from_inputs(lambda x: (max(x[0], 0), max(x[1], 0))),
    last_stage=Stage.WITHOUT_NMS,
)


def _branch_shape(node: Node) -> KnownShape:
    condition, a, b = node.inputs
    expect_ranks(node, 0, node.rank, node.rank)
    if node.is_static and condition.bounds == (0, 1):
        expect(agree(known_shape(a), known_shape(b)), "its sides differ in a size that it has fixed")
    return tuple(m if m == n else None for m, n in zip(known_shape(a), known_shape(b), strict=True))


BRANCH = Primitive(
    "branch",
    "One of two results, whose sizes may differ",
    Types((BOOL, ANY, ANY), ANY),
    _branch_shape,
    lambda shape, condition, a, b: a if condition else b,
    traits=Trait.ANY_WIDTH,
    bounds=from_inputs(lambda _, a, b: bounds.union(a, b)),
)
TRIM = Primitive(
    "trim",
    "The real entries of a padded input",
    Types((ANY,), ANY),
    known_shape,
    lambda shape, x, has_zeros=False: x[tuple(map(slice, shape))],
    bounds=same_entries,
    last_stage=Stage.WITHOUT_NMS,
)
WIDEN = Primitive(
    "widen",
    "A list with all its slots, real or not",
    Types((ANY,), ANY),
    lambda node: with_axis(node.inputs[0], 0, None),
    lambda shape, x: x,
    bounds=same_entries,
    is_foldable=False,
    last_stage=Stage.WITHOUT_NMS,
)
