"""Gathers along a large tensor's last axis by way of its transpose.

onnxruntime copies such entries one call at a time. Where pixels become tokens, the model transposes them anyway.
Before: `x[..., index]`. After: `x.T[index].T`.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_LARGE, _SHORTEST_ROW = 1 << 16, 16


@graph_pass(requires=Stage.STATIC)
def gather_whole_rows(program: Program, context: Context) -> Program:
    def replace(node: Node) -> Node:
        if node.op is prims.PERMUTE:
            return ops.permute(node.inputs[0], node.attrs["axes"])
        if node.op is not prims.GATHER or not node.is_float or math.prod(node.dims) < _LARGE:
            return node
        (x, index), last = node.inputs, node.rank - 1
        is_along_last = index.rank == 1 and node.attrs["axis"] == last
        if not is_along_last or math.prod(x.dims[:-1]) < _SHORTEST_ROW or x.dims[-1] > 2 * index.dims[0]:
            return node
        return ops.move_axis(ops.gather(ops.move_axis(x, last, 0), index, 0), 0, last)

    return program.transformed(replace)
