"""Does index arithmetic in int32 where the bounds allow it, for providers that lack int64 kernels.

Before: `gather(x, a * 4 + b)` in int64. After: the same in int32, with a cast after each top-k.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import fits_int32
from stillgraph.rewrites.ir.graph import Node, at, make, order, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def use_int32(program: Program, context: Context) -> Program:
    """For each old node a new one of the same dtype, which others may read as int32."""
    new: dict[Node, Node] = {}

    def as_int32(x: Node) -> Node:
        if x.dtype != torch.int64:
            return new[x]
        is_widened = new[x].op is prims.CAST and new[x].inputs[0].dtype == torch.int32
        return new[x].inputs[0] if is_widened else ops.cast(new[x], torch.int32)

    def as_index(x: Node) -> Node:
        """Gathers read either width, and a cast from int64 would take a trip to the CPU."""
        return as_int32(x) if fits_int32(x) and x.op is not prims.TOPK else new[x]

    def rewritten(node: Node) -> Node:
        index = node.op.index_input
        if node.has(Trait.ANY_WIDTH) and all(map(fits_int32, (node, *node.inputs))):
            dtype = torch.int32 if node.dtype == torch.int64 else node.dtype
            inputs = [as_index(x) if place == index else as_int32(x) for place, x in enumerate(node.inputs)]
            return ops.cast(make(node.op, inputs, node.shape, dtype, **node.attrs), node.dtype)
        return remake(
            node, [as_index(x) if place == index else new[x] for place, x in enumerate(node.inputs)], node.shape
        )

    for node in order(program.roots):
        with at(node.line):
            new[node] = rewritten(node)
    return program.mapped(new)
