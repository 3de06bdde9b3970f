"""Applies the batching rules, and gives them what they share.

A node that depends on an input is held by one whose entries are those of the first item, then of the second, and so
on. Its shape is whatever its rule found handy, and each reader reshapes it. Other nodes stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape, Size, at, make, order
from stillgraph.rewrites.ir.primitives.record import Primitive

MOST_ITEMS = 1 << 20

BatchingRule = Callable[["Mapper", Node], Node]
BATCHING_RULES: dict[Primitive, BatchingRule] = {}


def maps(*primitives: Primitive) -> Callable[[BatchingRule], BatchingRule]:
    def register(function: BatchingRule) -> BatchingRule:
        BATCHING_RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def batch_size() -> Node:
    """The one size that a file may leave open."""
    items = make(prims.INPUT, [], (), torch.int64, place="batch")
    return make(prims.SIZE, [ops.minimum(items, MOST_ITEMS)], (), torch.int64, given="batch")


def has_unit_axis(x: Node) -> bool:
    """Whether the batch can take the place of its first axis."""
    return x.shape[:1] == (1,)


class Mapper:
    def __init__(self, items: Size, held: dict[Node, Node]) -> None:
        self.items, self.held = items, held

    @classmethod
    def of_graph(cls, roots: Iterable[Node]) -> Mapper:
        mapper = cls(batch_size(), {})
        for node in order(roots):
            if node.op in (prims.INPUT, prims.NOISE) or any(x in mapper for x in node.inputs):
                with at(node.line):
                    mapper.held[node] = BATCHING_RULES[node.op](mapper, node)
        return mapper

    def __contains__(self, node: Node) -> bool:
        return node in self.held

    def stacked(self, x: Node, rank: int = 0) -> Node:
        """With the batch as a new first axis, after axes of size 1 have brought it to `rank`."""
        shape: Shape = (self.items, *dims_at_rank(x, rank))
        return ops.reshape(self.held[x], shape) if x in self else ops.expand(x, shape)

    def folded(self, x: Node, rank: int = 0) -> Node:
        """With the rows of all items along its first axis."""
        rows, *rest = dims_at_rank(x, rank)
        shape = (sizes.mul(self.items, rows), *rest)
        return ops.expand(x, shape) if x not in self and rows == 1 else ops.reshape(self.stacked(x, rank), shape)

    def is_folded(self, x: Node) -> bool:
        return x in self and x.rank == self.held[x].rank > 1 and self.held[x].shape[1:] == x.shape[1:]

    def offsets(self, rows: int, step: int, dtype: torch.dtype) -> Node:
        """0, `step`, twice that and so on, for `rows` of each item."""
        return ops.cast(ops.mul(ops.iota(sizes.mul(self.items, rows)), step), dtype)


def dims_at_rank(x: Node, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - x.rank) + x.dims
