"""Divides in float64 where the quotient decides something, for runtimes that multiply by the reciprocal.

Before: `floor(a / b)`, where 21 / 7 may come out below 3. After: `floor(float(double(a) / double(b)))`.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_DECIDING = (prims.LT, prims.LE, prims.EQ, prims.FLOOR, prims.CEIL, prims.ROUND)


@graph_pass(requires=Stage.STATIC)
def divide_exactly(program: Program, context: Context) -> Program:
    return program.transformed(_on_exact_quotients)


def _on_exact_quotients(node: Node) -> Node:
    if node.op in _DECIDING or (node.op is prims.CAST and not node.is_float):
        return remake(node, [_exact(x) for x in node.inputs], node.shape)
    return node


def _exact(node: Node) -> Node:
    if node.op is not prims.DIV or node.dtype != torch.float32:
        return node
    return ops.cast(ops.div(*(ops.cast(x, torch.float64) for x in node.inputs)), torch.float32)
