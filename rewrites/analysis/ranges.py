"""The range of each column of a float table, where clipping or constants tell one."""

from __future__ import annotations

import math

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, compute

Ranges = tuple[torch.Tensor, torch.Tensor]

_MOST_ENTRIES = 1 << 16


def column_ranges(table: Node, known: Memo | None = None) -> Ranges | None:
    """The least and the greatest that any row can hold, each of the shape [1, ...]. NaN is not considered."""
    memo, row = known or Memo(), [size if isinstance(size, int) else 0 for size in (1, *table.shape[1:])]
    is_narrow = table.rank > 0 and 0 < math.prod(row) <= _MOST_ENTRIES
    return memo.get(table, lambda: _ranges(table, row, memo)) if is_narrow else None


def _over_rows(low: torch.Tensor, high: torch.Tensor, row: list[int]) -> Ranges:
    return low.reshape(-1, *row[1:]).amin(0, keepdim=True), high.reshape(-1, *row[1:]).amax(0, keepdim=True)


def _ranges(node: Node, row: list[int], known: Memo) -> Ranges | None:
    op, axis = node.op, node.attrs.get("axis")
    if op is prims.CLIP:
        return torch.full(row, node.attrs["low"], dtype=torch.float64), torch.full(
            row, node.attrs["high"], dtype=torch.float64
        )
    if op is prims.CONSTANT or (op is prims.EXPAND and node.inputs[0].is_constant):
        value = (node if node.is_constant else node.inputs[0]).value.double()
        value = value.expand(-1 if value.dim() == node.rank else 1, *row[1:])
        return _over_rows(value, value, row) if value.numel() else None
    if op is prims.WIDEN:  # the slots that it adds are never read as real
        return column_ranges(node.inputs[0], known)
    if op not in (prims.GATHER, prims.SLICE, prims.CONCAT, prims.RESHAPE):
        return None
    parts = [column_ranges(x, known) for x in (node.inputs if op is prims.CONCAT else node.inputs[:1])]
    if op is prims.CONCAT and axis != 0:  # columns of which nothing is known do not spoil the others
        unknown = [torch.full((1, *x.shape[1:]), torch.inf, dtype=torch.float64) for x in node.inputs]  # type: ignore[arg-type]
        parts = [part or (-far, far) for part, far in zip(parts, unknown, strict=True)]
    lows, highs = ([part[side] for part in parts if part] for side in (0, 1))
    if len(lows) < len(parts):
        return None
    if axis == 0 and node.rank == node.inputs[0].rank:
        return _over_rows(torch.cat(lows), torch.cat(highs), row)
    if op is prims.RESHAPE:
        return _over_rows(lows[0], highs[0], row) if lows[0].numel() % math.prod(row) == 0 else None
    if axis == 0 or (op is prims.GATHER and not node.inputs[1].is_constant):
        return None
    index = [node.inputs[1].value] if op is prims.GATHER else []
    return compute(node, row, [*lows, *index]).double(), compute(node, row, [*highs, *index]).double()
