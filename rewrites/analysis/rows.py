"""Tells the nodes that take whole rows of a table."""

from __future__ import annotations

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node


def takes_rows(node: Node) -> bool:
    return node.op is prims.GATHER and node.attrs["axis"] == 0 and node.inputs[1].rank > 0


def takes_listed_rows(node: Node) -> bool:
    """By a vector, so that the result has the table's axes."""
    return takes_rows(node) and node.inputs[1].rank == 1
