"""Gives all inputs of a `where` its full shape, for toolchains whose selection does not broadcast.

Before: `where(mask, x, 0.0)`. After: `where(mask, x, full_like(x, 0.0))`.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def expand_choices(program: Program, context: Context) -> Program:
    return program.transformed(_expanded)


def _expanded(node: Node) -> Node:
    if node.op not in (prims.WHERE, prims.BRANCH) or not node.shape:
        return node
    return ops.where(*(ops.expand(x, node.shape) for x in node.inputs))
