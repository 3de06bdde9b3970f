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


def after_the_first_layers(roots: Sequence[Node]) -> set[Node]:
    """The weighted layers and lookups in stored tables, and all that reads them."""
    found: set[Node] = set()
    for node in order(roots):
        is_lookup = node.op is prims.GATHER and node.is_float and node.inputs[0].is_constant and node.inputs[0].rank > 1
        if is_lookup or is_weighted(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found
