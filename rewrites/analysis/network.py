"""Tells the network of a graph from what follows it."""

from __future__ import annotations

from collections.abc import Sequence

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order


def is_weighted(node: Node) -> bool:
    """Whether it is a convolution or a product with stored weights."""
    return node.op in (prims.CONV, prims.MATMUL) and node.is_float and any(x.is_constant for x in node.inputs[:2])


def up_to_the_last_layers(roots: Sequence[Node]) -> set[Node]:
    """The weighted layers, and all that they read."""
    return set(order(filter(is_weighted, order(roots))))
