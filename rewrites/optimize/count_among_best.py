"""Counts a filter among the best k that were taken of it, and not along all of a long axis.

Before: `min(mask.sum(), k)`, beside `best = where(mask, x, worst).topk(k)`.
After:  `(best > worst).sum()`.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, scalar, transform, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_COUNTED_AXIS = 4  # times k: from here on, counting among the best is faster


@graph_pass(requires=Stage.STATIC)
def count_among_best(program: Program, context: Context) -> Program:
    roots = program.roots
    used_by = users(roots)
    rankings = {mask: node for node in used_by if (mask := _mask_of(node))}
    new: dict[Node, Node] = {}
    for count in used_by:
        mask = count.inputs[0] if count.op is prims.COUNT else None
        if mask not in rankings or count in roots:
            continue
        best = rankings[mask]
        if all(_caps(user, best.dims[0]) for user in used_by[count]) and count not in order([best], mask.inputs):
            new = transform([best], given=new)
            key = new[best.inputs[0]]
            with at(count.line):
                passed = ops.lt(worst_key(key.dtype), ops.gather(key, new[best], 0))
                new.setdefault(count, sizes.node(ops.count(passed)))
    return program.mapped(transform(roots, given=new))


def _mask_of(best: Node) -> Node | None:
    """The filter behind a top-k that leaves most of its axis out."""
    if best.op is not prims.TOPK or best.rank != 1 or best.inputs[0].op is not prims.WHERE:
        return None
    key = best.inputs[0]
    mask, _, fill = key.inputs
    is_filter = key.is_float and fill is scalar(worst_key(key.dtype), key.dtype) and mask.shape == key.shape
    return mask if is_filter and key.dims[0] >= _COUNTED_AXIS * best.dims[0] else None


def _caps(user: Node, most: int) -> bool:
    return user.op is prims.MINIMUM and user.inputs[1].is_constant and user.inputs[1].bounds[1] <= most
