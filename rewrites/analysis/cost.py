"""What a node costs to run."""

from __future__ import annotations

import math
from collections.abc import Callable

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.graph import Node, Size


def macs_of(node: Node, extent: Callable[[Size], int] = sizes.high) -> int:
    if node.op is prims.MATMUL:
        return math.prod(map(extent, (*node.shape, node.inputs[0].shape[-1])))
    if node.op is prims.CONV:
        places = node.inputs[0] if node.attrs["transposed"] else node
        return math.prod(map(extent, (*places.shape, *node.inputs[1].shape[1:])))
    if node.op is prims.RECURRENT and not node.attrs["result"]:
        x, _, weights, recurrence, *_ = node.inputs
        return math.prod(map(extent, x.shape[:2])) * (math.prod(weights.dims) + math.prod(recurrence.dims))
    return 0
