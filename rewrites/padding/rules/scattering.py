"""Writes by index.

Before: `x[index] = updates` for n entries. After: padding goes to a spare slot, which is cut off.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.padding.padder import Padder, fit, rule


@rule(prims.SCATTER)
def _scatter(p: Padder, node: Node) -> Node:
    (x, index, updates), axis = node.inputs, node.attrs["axis"]
    spare = p[x].dims[axis]
    places = ops.clamp_index(p[index], spare - 1)
    extents = [max(own, other) for own, other in zip(p[x].dims, places.dims, strict=True)]
    extents[axis] = spare
    if (real := p.real(index)) is not None:
        places = ops.where(real, places, spare)
        extents[axis] += 1
    return ops.scatter(fit(p[x], extents), places, fit(p[updates], places.dims), **node.attrs)
