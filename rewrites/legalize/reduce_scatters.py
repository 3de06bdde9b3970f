"""Makes a scatter that combines its entries a reduction, for toolchains whose scatter only sets.

Before: `x.scatter_add(0, index, updates)`. After: `x + where(index == place, updates, 0).sum(1)`, for all places.
That compares each place with each update, so a large one stays.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_MOST_PAIRS = 1 << 26


@graph_pass(requires=Stage.STATIC)
def reduce_scatters(program: Program, context: Context) -> Program:
    return program.transformed(_reduced)


def _reduced(node: Node) -> Node:
    if node.op is not prims.SCATTER or node.attrs["kind"] == "set":
        return node
    (x, index, updates), axis, kind = node.inputs, node.attrs["axis"], node.attrs["kind"]
    if math.prod(index.dims) * x.dims[axis] > _MOST_PAIRS:
        return node
    for place, extent in enumerate(index.dims):
        updates = ops.narrow(updates, place, 0, extent)
    places = ops.cast(ops.along(ops.iota(x.dims[axis]), axis, x.rank + 1), index.dtype)
    nothing = prims.identity_of(kind, x.dtype)
    spread = ops.where(ops.eq(ops.unsqueeze(index, axis), places), ops.unsqueeze(updates, axis), nothing)
    arrived = ops.pad(ops.reduce(spread, kind, [axis + 1]), [0] * x.rank, x.shape, nothing)
    return ops.reduce(ops.stack([x, arrived], 0), kind, [0])
