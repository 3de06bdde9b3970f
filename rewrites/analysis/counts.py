"""The counts that a size is made of."""

from __future__ import annotations

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size


def counts_in_shape(node: Node) -> set[Node]:
    return {count for size in node.shape for count in counts_in(size, Memo())}


def counts_in(size: Size, found: Memo) -> dict[Node, int]:
    """The counts that `size` is made of, each with the largest value that matters to it."""
    return {} if isinstance(size, int) else found.get(size, lambda: _find_counts(size, found))


def _find_counts(size: Node, found: Memo) -> dict[Node, int]:
    if "given" in size.attrs:  # the size of an input, whose slots are settled
        return {}
    if size.op in (prims.COUNT, prims.SIZE):
        return {size: sizes.high(size)}
    result: dict[Node, int] = {}
    if not size.shape and all(not x.shape for x in size.inputs):
        for x in size.inputs[1:] if size.op in (prims.BRANCH, prims.WHERE) else size.inputs:
            for count, bound in counts_in(x, found).items():
                capped = min(bound, sizes.high(size)) if size.op is prims.MINIMUM and x is count else bound
                result[count] = max(result.get(count, 0), capped)
    return result
