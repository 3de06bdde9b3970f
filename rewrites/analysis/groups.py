"""How many entries of a list of group numbers can be in each group, where the graph proves it."""

from __future__ import annotations

import functools
import math
from collections import Counter

import torch

from stillgraph.rewrites.analysis.ranges import Ranges
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.bounds import of_dtype
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, compute
from stillgraph.rewrites.ir.primitives.record import Trait

_MOST_ENTRIES = 1 << 24


def group_sizes(groups: Node) -> Counter[int] | None:
    memo = Memo()
    found: Counter[int] | None = memo.get(("sizes", groups), lambda: _group_sizes(groups, memo))
    return found


def _group_sizes(groups: Node, memo: Memo) -> Counter[int] | None:
    def of(part: Node) -> Counter[int] | None:
        found: Counter[int] | None = memo.get(("sizes", part), lambda: _group_sizes(part, memo))
        return found

    if groups.is_float:
        return None
    if groups.bounds[0] == groups.bounds[1]:
        return Counter({groups.bounds[0]: sizes.high(sizes.product(groups.shape))})
    if groups.op is prims.SLICE and groups.rank == 1:
        return of(groups.inputs[0])
    if groups.op is prims.GATHER and groups.inputs[0].rank == 1 and groups.inputs[1].has(Trait.DISTINCT):
        return of(groups.inputs[0]) if groups.rank == 1 else None
    if groups.op is prims.CONCAT:
        pieces = [of(piece) for piece in groups.inputs]
        return None if None in pieces else sum(filter(None, pieces), Counter())
    ranges = _entry_ranges(groups, memo) if _is_small(groups) else None
    return Counter(ranges[0].flatten().tolist()) if ranges and torch.equal(*ranges) else None


def _is_small(node: Node) -> bool:
    return node.is_static and 0 < math.prod(node.dims) <= _MOST_ENTRIES


def _entry_ranges(node: Node, memo: Memo) -> Ranges:
    """The least and the greatest value of each entry."""
    low, high = (torch.tensor(bound).expand(node.dims) for bound in node.bounds)
    can_wrap = node.op is prims.ADD and node.bounds == of_dtype(node.dtype)
    if node.is_constant:
        return node.value.long(), node.value.long()
    if (node.has(Trait.MONOTONIC) or node.op is prims.GATHER) and all(map(_is_small, node.inputs)) and not can_wrap:
        parts = [memo.get(x, functools.partial(_entry_ranges, x, memo)) for x in node.inputs]
        if node.op is not prims.GATHER or torch.equal(*parts[1]):
            low, high = (compute(node, node.dims, [part[side] for part in parts]).long() for side in (0, 1))
        elif node.inputs[0].rank == 1 and torch.equal(*parts[0]):
            low, high = _looked_up(parts[0][0], parts[1], (low, high))
    return low, high


def _looked_up(table: torch.Tensor, places: Ranges, otherwise: Ranges) -> Ranges:
    """A place that stays inside one run of equal entries gives that entry."""
    first, last = (side.clamp(0, len(table) - 1) for side in places)
    runs = table.unique_consecutive(return_inverse=True)[1]
    is_known = runs[first] == runs[last]
    return table[first].where(is_known, otherwise[0]), table[first].where(is_known, otherwise[1])
