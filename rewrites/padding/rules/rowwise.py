"""Operators that never mix real entries with padding.

Before: `f(x)` on n rows. After: `f(x)` on all slots.
"""

from __future__ import annotations

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import of_dtype
from stillgraph.rewrites.ir.graph import Node, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.padding.padder import Padder, fit, rule


@rule(prims.INPUT, prims.CONSTANT)
def _unchanged(p: Padder, node: Node) -> Node:
    return node


@rule(prims.NOISE)
def _noise(p: Padder, node: Node) -> Node:
    return remake(node, (), p.extents(node))


@rule(prims.POLYNOMIAL)
def _polynomial(p: Padder, node: Node) -> Node:
    atoms = [p[x] for x in node.inputs]
    if len(atoms) >= 8 and node.attrs["terms"] == tuple((1, (place,)) for place in range(len(atoms))):
        return ops.reduce(ops.stack(atoms, 0), "sum", [0])  # in this form, a loop's counts can be batched
    return remake(node, atoms, ())


@rule(*(op for op in prims.ALL if Trait.POINTWISE in op.traits))
def _pointwise(p: Padder, node: Node) -> Node:
    inputs = [p.aligned(x, node) for x in node.inputs]
    if node.op is prims.WHERE:
        return ops.where(*inputs)
    if node.op in (prims.DIV, prims.MOD, prims.FMOD) and not node.is_float:  # a zero divisor would fault
        divisor = p.aligned(node.inputs[1], node, p.filled(node.inputs[1], 1))
        inputs[1] = divisor if divisor.bounds[0] > 0 else ops.where(ops.eq(divisor, 0), 1, divisor)
        least = of_dtype(node.dtype)[0]
        if inputs[0].bounds[0] == least and divisor.bounds[0] < 0:  # so would the least integer by -1
            inputs[1] = ops.where(ops.both(ops.eq(inputs[0], least), ops.eq(divisor, -1)), 1, inputs[1])
    return remake(node, inputs, ops.broadcast_shape([x.shape for x in inputs]))


@rule(prims.EXPAND)
def _expand(p: Padder, node: Node) -> Node:
    return ops.expand(p.aligned(node.inputs[0], node), p.extents(node))


@rule(prims.PERMUTE)
def _permute(p: Padder, node: Node) -> Node:
    return ops.permute(p[node.inputs[0]], node.attrs["axes"])


@rule(prims.WIDEN, prims.TRIM)
def _all_slots(p: Padder, node: Node) -> Node:
    return p[node.inputs[0]]


@rule(prims.BRANCH)
def _branch(p: Padder, node: Node) -> Node:
    condition, a, b = (p[x] for x in node.inputs)
    return ops.where(condition, fit(a, p.extents(node)), fit(b, p.extents(node)))


@rule(prims.LAYER)
def _layer(p: Padder, node: Node) -> Node:
    """Its inputs' data-dependent axes are the same axes of its result, and it works along none."""
    extents, inputs = p.extents(node), []
    for place, x in enumerate(node.inputs):
        data = p.filled(x, 0) if node.attrs["reads_positions"] else p[x]
        shared = node.attrs["free_axes"] if place in node.attrs["carriers"] else 0
        inputs.append(fit(data, (*extents[:shared], *data.dims[shared:])))
    return remake(node, inputs, extents)


@rule(prims.GRID_SAMPLE)
def _grid_sample(p: Padder, node: Node) -> Node:
    return remake(node, [p[node.inputs[0]], p.filled(node.inputs[1], 0)], p.extents(node))


@rule(prims.ROI_ALIGN)
def _roi_align(p: Padder, node: Node) -> Node:
    (x, boxes, images), extents = node.inputs, p.extents(node)
    # A box in the padding, or on a side that is not taken, may hold anything. NaN would be read out of bounds,
    # and with `ratio` 0 a huge box would take a huge time and an inverted one would fault.
    rows = fit(p[boxes] if node.attrs["ratio"] else p.filled(boxes, 0), (extents[0], 4))
    rows = ops.where(ops.lt(ops.pointwise(prims.ABS, rows), ops.farthest_box(x, **node.attrs)), rows, 0)
    if node.attrs["aligned"] and not node.attrs["ratio"]:
        starts, ends = (ops.narrow(rows, 1, first, 2) for first in (0, 2))
        rows = ops.concat([starts, ops.maximum(starts, ends)], 1)
    return remake(node, [p[x], rows, ops.clamp_index(fit(p[images], extents[:1]), x.dims[0] - 1)], extents)
