"""The range of each integer node. It gives proven capacities, and spares checks on indices.

No range may lean on a check having passed: the graph must not fault when one has failed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from stillgraph._base.targets import EXACT_IN_FLOAT16, Target

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node, Size

Range = tuple[int, int]

UNBOUNDED = 2**62  # a size at least this large has no bound that we know
EXACT_IN_FLOAT = 1 << 24  # float32 holds every integer up to this


def exact_in_float(target: Target) -> int:
    return EXACT_IN_FLOAT16 if target.computes_in_float16 else EXACT_IN_FLOAT


def of(size: Size) -> Range:
    return (size, size) if isinstance(size, int) else size.bounds


def of_dtype(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits_int32(node: Node) -> bool:
    """Whether `node` is no int64, or one that int32 would hold."""
    low, high = of_dtype(torch.int32)
    return node.dtype != torch.int64 or low <= node.bounds[0] <= node.bounds[1] <= high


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


def union(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def infer(node: Node) -> Range:
    """What the primitive's rule gives, unless that would wrap round."""
    whole, found = of_dtype(node.dtype), node.op.bounds(node)
    return found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole
