"""Writes SiLU with `tanh`, for a toolchain that fuses its usual form into a coarse approximation.

Before: `x * sigmoid(x)`, which QNN gets wrong by 0.4% in each layer. After: `h * (1 + tanh(h))` with `h = x / 2`.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def swish_by_tanh(program: Program, context: Context) -> Program:
    def replace(node: Node) -> Node:
        for x, gate in (node.inputs, node.inputs[::-1]) if node.op is prims.MUL else ():
            if gate.op is prims.SIGMOID and gate.inputs[0] is x:
                half = ops.mul(x, 0.5)
                return ops.mul(half, ops.add(ops.pointwise(prims.TANH, half), 1))
        return node

    return program.transformed(replace)
