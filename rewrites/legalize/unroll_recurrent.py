"""Unrolls an LSTM or a GRU whose sequences vary in length, for toolchains whose operator takes no lengths.

Before: `lstm(x, lengths)`. After: one cell for each slot, whose state stands still past its length.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.CAPTURED)
def unroll_recurrent(program: Program, context: Context) -> Program:
    def unrolled(node: Node) -> Node:
        if node.op is not prims.RECURRENT or sizes.low(node.inputs[1]) >= sizes.high(node.inputs[0].shape[0]):
            return node
        (x, lengths, *rest), cell = node.inputs, dict(node.attrs)
        result: int = cell.pop("result")
        return ops.unrolled_recurrent(x, lengths, rest[:3], rest[3:], **cell)[result]

    return program if context.target.takes_sequence_lengths else program.transformed(unrolled)
