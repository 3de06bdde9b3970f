"""The range of each integer node. It gives proven capacities, and spares checks on indices.

No range may lean on a check having passed: the graph must not fault when one has failed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from stillgraph.rewrites._graph import Node, Size

Range = tuple[int, int]

UNBOUNDED = 2**62  # a size at least this large has no bound that we know
EXACT_IN_FLOAT = 1 << 24  # float32 holds every integer up to this
_SAME_ENTRIES = {"expand", "reshape", "permute", "slice", "gather", "gather_elements", "widen"}


def of(size: Size) -> Range:
    return (size, size) if isinstance(size, int) else size.bounds


def of_dtype(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def times(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def of_terms(terms: Iterable[tuple[int, Iterable[Range]]]) -> Range:
    """The range of a sum of products, each given as a coefficient and the ranges of its factors."""
    low = high = 0
    for coefficient, factors in terms:
        product = (coefficient, coefficient)
        for factor in factors:
            product = times(product, factor)
        low, high = low + product[0], high + product[1]
    return low, high


def infer(node: Node) -> Range:
    whole = of_dtype(node.dtype)
    found = _of_positions(node)
    if found is None and not any(x.is_float for x in node.inputs):
        found = _of_values(node, [x.bounds for x in node.inputs])
    if found is None:
        return whole
    if node.op == "polynomial":  # Python's integers do not wrap round
        return max(found[0], whole[0]), min(found[1], whole[1])
    return found if whole[0] <= found[0] and found[1] <= whole[1] else whole


def _of_positions(node: Node) -> Range | None:
    if node.op == "iota":
        return 0, max(of(node.shape[0])[1] - 1, 0)
    if node.op in ("count", "nms_count"):
        return 0, of(node.inputs[0].shape[0])[1]
    if node.op in ("nonzero", "rank", "nms", "topk", "argmax"):
        return 0, max(of(node.inputs[0].shape[node.attrs.get("axis", 0)])[1] - 1, 0)
    return None


def _union(ranges: list[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _of_values(node: Node, given: list[Range]) -> Range | None:
    op, attrs = node.op, node.attrs
    kind = attrs.get("kind")
    if op in _SAME_ENTRIES or (op == "reduce" and kind in ("max", "min")):
        return given[0]
    if op in ("concat", "pad"):
        return _union(given)
    if op in ("where", "select"):
        return _union(given[1:])
    if op == "scatter" and kind in ("set", "max", "min"):
        return _union([given[0], given[2]])
    if op == "polynomial":
        return of_terms((c, [given[i] for i in factors]) for c, factors in attrs["terms"])
    if op == "cumsum" or (op == "reduce" and kind == "sum"):
        axes = attrs["axes"] if op == "reduce" else (attrs["axis"],)
        return times(given[0], (0, math.prod(of(node.inputs[0].shape[axis])[1] for axis in axes)))
    if len(given) == 1:
        return _of_unary(node, *given[0])
    return _of_binary(op, given[0], given[1]) if len(given) == 2 else None


def _of_unary(node: Node, low: int, high: int) -> Range | None:
    if node.op == "cast":
        return (low, high) if node.dtype != torch.bool else None
    if node.op in ("size", "relu"):
        return max(low, 0), max(high, 0)
    ranges = {"neg": (-high, -low), "abs": (0, max(-low, high)), "not": (1 - high, 1 - low)}
    return ranges.get(node.op)


def _of_binary(op: str, a: Range, b: Range) -> Range | None:
    if op == "add":
        return a[0] + b[0], a[1] + b[1]
    if op == "sub":
        return a[0] - b[1], a[1] - b[0]
    if op == "mul":
        return times(a, b)
    if op in ("minimum", "and"):
        return min(a[0], b[0]), min(a[1], b[1])
    if op in ("maximum", "or"):
        return max(a[0], b[0]), max(a[1], b[1])
    if op == "div" and a[0] >= 0 and b[0] > 0:
        return a[0] // b[1], a[1] // b[0]
    if op == "mod" and b[0] > 0:
        return 0, b[1] - 1
    if op == "lt":
        return int(a[1] < b[0]), int(a[0] < b[1])
    if op == "le":
        return int(a[1] <= b[0]), int(a[0] <= b[1])
    if op == "eq":
        return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])
    return None
