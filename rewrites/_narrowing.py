"""Does index arithmetic in int32 where the bounds allow it, for providers that lack int64 kernels.

Before: `gather(x, a * 4 + b)` in int64. After: the same in int32, with a cast after each top-k.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph.rewrites import _bounds
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites._graph import Node, current, make, order, remake
from stillgraph.rewrites._kernels import POINTWISE

_ANY_WIDTH = {
    *POINTWISE,
    "expand",
    "reshape",
    "permute",
    "slice",
    "pad",
    "concat",
    "select",
    "reduce",
    "cumsum",
}
_ANY_WIDTH |= {"gather", "gather_elements", "scatter", "iota", "count", "polynomial"}
_INDEX_INPUT = {"gather": 1, "gather_elements": 1, "scatter": 1}


def _fits(node: Node) -> bool:
    low, high = _bounds.of_dtype(torch.int32)
    return node.dtype != torch.int64 or low <= node.bounds[0] <= node.bounds[1] <= high


def narrow_integers(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each old node a new one of the same dtype, which others may read as int32."""
    new: dict[Node, Node] = {}

    def narrow(x: Node) -> Node:
        if x.dtype != torch.int64:
            return new[x]
        is_widened = new[x].op == "cast" and new[x].inputs[0].dtype == torch.int32
        return new[x].inputs[0] if is_widened else ops.cast(new[x], torch.int32)

    def as_index(x: Node) -> Node:
        """Gathers read either width, and a cast from int64 would take a trip to the CPU."""
        return narrow(x) if _fits(x) and x.op != "topk" else new[x]

    for node in order(roots):
        current().site, index = node.site, _INDEX_INPUT.get(node.op)
        if node.op in _ANY_WIDTH and all(map(_fits, (node, *node.inputs))):
            dtype = torch.int32 if node.dtype == torch.int64 else node.dtype
            inputs = [as_index(x) if place == index else narrow(x) for place, x in enumerate(node.inputs)]
            new[node] = ops.cast(make(node.op, inputs, node.shape, dtype, **node.attrs), node.dtype)
        else:
            inputs = [as_index(x) if place == index else new[x] for place, x in enumerate(node.inputs)]
            new[node] = remake(node, inputs, node.shape)
    return new
