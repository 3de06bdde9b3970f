"""One rule for each primitive of a static graph.

Before: `conv(x[1, c, h, w])`, `topk(y[n], axis=0)`. After: `conv(x[batch, c, h, w])`, `topk(y[batch, n], axis=1)`.
"""

from __future__ import annotations

import functools
import math

from stillgraph._base.refusals import Unsupported
from stillgraph.rewrites.batching.mapper import Mapper, dims_at_rank, has_unit_axis, maps
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape, make, remake, scalar
from stillgraph.rewrites.ir.primitives.record import Trait

_FIXED_BATCH = "Export without dynamic_batch, once for each batch size."


def _folded_shape(m: Mapper, node: Node) -> Shape:
    return sizes.mul(m.items, node.dims[0]), *node.dims[1:]


@maps(prims.INPUT, prims.NOISE)
def _leaf(m: Mapper, node: Node) -> Node:
    return make(node.op, [], (m.items, *node.dims[has_unit_axis(node) :]), node.dtype, **node.attrs)


@maps(prims.RESHAPE)
def _reshape(m: Mapper, node: Node) -> Node:
    return m.held[node.inputs[0]]


@maps(prims.EXPAND)
def _expand(m: Mapper, node: Node) -> Node:
    if has_unit_axis(node):
        return ops.expand(m.folded(node.inputs[0], node.rank), _folded_shape(m, node))
    return ops.expand(m.stacked(node.inputs[0], node.rank), (m.items, *node.dims))


@maps(prims.BRANCH, *(op for op in prims.ALL if Trait.POINTWISE in op.traits))
def _pointwise(m: Mapper, node: Node) -> Node:
    """A layer's rows stay folded through its bias and activation, which runtimes fuse with it."""
    folds = has_unit_axis(node) or (
        any(map(m.is_folded, node.inputs))
        and all(dims_at_rank(x, node.rank)[0] == (node.dims[0] if x in m else 1) for x in node.inputs)
    )
    inputs = [(m.folded if folds else m.stacked)(x, node.rank) if x in m else x for x in node.inputs]
    shape: Shape = _folded_shape(m, node) if folds else (m.items, *node.dims)
    return make(prims.WHERE if node.op is prims.BRANCH else node.op, inputs, shape, node.dtype, **node.attrs)


@maps(prims.POLYNOMIAL)
def _polynomial(m: Mapper, node: Node) -> Node:
    atoms = [m.stacked(x) if x in m else x for x in node.inputs]
    products = (
        functools.reduce(ops.mul, [atoms[place] for place in factors], scalar(coefficient, node.dtype))
        for coefficient, factors in node.attrs["terms"]
    )
    return functools.reduce(ops.add, products)


@maps(prims.COUNT)
def _count(m: Mapper, node: Node) -> Node:
    return ops.reduce(ops.cast(m.stacked(node.inputs[0]), node.dtype), "sum", [1])


def _touches_first_axis(node: Node) -> bool:
    if node.op is prims.PERMUTE:
        return bool(node.attrs["axes"][0] != 0)
    return 0 in node.attrs.get("axes", [node.attrs.get("axis")])


@maps(prims.PERMUTE, prims.SLICE, prims.CONCAT, prims.GATHER_ELEMENTS, prims.SCATTER)
@maps(prims.REDUCE, prims.ARGMAX, prims.SOFTMAX, prims.CUMSUM, prims.TOPK)
def _along_axes(m: Mapper, node: Node) -> Node:
    if all(map(has_unit_axis, (node, *node.inputs))) and not _touches_first_axis(node):
        return remake(node, list(map(m.folded, node.inputs)), _folded_shape(m, node))
    moved = node.op.batched(node) if node.op.batched else {"axis": node.attrs["axis"] + 1}
    inputs = list(map(m.stacked, node.inputs))
    return make(node.op, inputs, (m.items, *node.dims), node.dtype, **{**node.attrs, **moved})


@maps(prims.PAD)
def _pad(m: Mapper, node: Node) -> Node:
    (x, fill), before = node.inputs, node.attrs["before"]
    if fill in m:
        inside = ops.pad(ops.full(x.dims, 1, x.dtype), before, node.dims, 0)
        padded = ops.pad(m.stacked(x), (0, *before), (m.items, *node.dims), 0)
        return ops.where(ops.eq(inside, 0), m.stacked(fill, node.rank), padded)
    if has_unit_axis(node) and has_unit_axis(x):
        return ops.pad(m.folded(x), before, _folded_shape(m, node), fill)
    return ops.pad(m.stacked(x), (0, *before), (m.items, *node.dims), fill)


@maps(prims.GATHER)
def _gather(m: Mapper, node: Node) -> Node:
    (x, index), axis = node.inputs, node.attrs["axis"]
    before, length, after = math.prod(x.dims[:axis]), x.dims[axis], math.prod(x.dims[axis + 1 :])
    if index not in m:
        folds = axis > 0 and has_unit_axis(x)
        return ops.gather(m.folded(x), index, axis) if folds else ops.gather(m.stacked(x), index, axis + 1)
    if x not in m:
        taken = ops.gather(x, m.folded(index) if has_unit_axis(index) else m.stacked(index), axis)
        return taken if before == 1 else ops.move_axis(taken, axis, 0)
    count = math.prod(index.dims)
    if before == after == 1:
        return ops.gather_elements(ops.reshape(m.held[x], (m.items, length)), _as_rows(m, index, count), 1)
    # Each item's slices lie end to end in one table, so that whole rows are copied.
    starts = ops.reshape(m.offsets(before, length, index.dtype), (m.items, before, 1))
    table = ops.reshape(m.held[x], (sizes.mul(m.items, before * length), after))
    return ops.gather(table, ops.add(_as_rows(m, index, 1, count), starts), 0)


def _as_rows(m: Mapper, x: Node, *shape: int) -> Node:
    return ops.reshape(m.held[x], (m.items, *shape))


@maps(prims.MATMUL)
def _matmul(m: Mapper, node: Node) -> Node:
    a, b = node.inputs
    if b not in m and b.rank == 2:
        return ops.matmul(m.folded(a), b)
    view = m.folded if node.rank > 2 and has_unit_axis(node) else m.stacked
    return ops.matmul(*(view(x, node.rank) if x in m else x for x in (a, b)))


@maps(prims.CONV)
def _conv(m: Mapper, node: Node) -> Node:
    x, weight, *bias = node.inputs
    if weight in m:
        raise Unsupported("This convolution's weights differ from item to item of the batch.", _FIXED_BATCH, node.line)
    if bias and bias[0] in m:
        result = ops.reshape(remake(node, [m.folded(x), weight], _folded_shape(m, node)), (m.items, *node.dims))
        return ops.add(result, _as_rows(m, bias[0], 1, node.dims[1], *[1] * (node.rank - 2)))
    return remake(node, [m.folded(x), weight, *bias], _folded_shape(m, node))


@maps(prims.POOL, prims.GRID_SAMPLE)
def _on_images(m: Mapper, node: Node) -> Node:
    return remake(node, list(map(m.folded, node.inputs)), _folded_shape(m, node))


@maps(prims.ROI_ALIGN)
def _roi_align(m: Mapper, node: Node) -> Node:
    x, boxes, images = node.inputs
    places = m.stacked(images)
    if x in m:
        places = ops.add(places, ops.unsqueeze(m.offsets(1, x.dims[0], images.dtype), 1))
    return remake(node, [m.folded(x) if x in m else x, m.folded(boxes), ops.flatten(places)], _folded_shape(m, node))


@maps(prims.RECURRENT)
def _recurrent(m: Mapper, node: Node) -> Node:
    x, lengths, *rest = node.inputs
    if any(weight in m for weight in rest[:3]):
        raise Unsupported("This recurrent layer's weights differ from item to item.", _FIXED_BATCH, node.line)
    batch, axis = sizes.mul(m.items, x.dims[1]), node.rank - 2

    def side_by_side(given: Node) -> Node:
        return ops.reshape(ops.move_axis(m.stacked(given), 0, 1), (given.dims[0], batch, given.dims[2]))

    inputs = [side_by_side(x), m.folded(lengths), *rest[:3], *map(side_by_side, rest[3:])]
    result = remake(node, inputs, ops.replaced(node.shape, axis, batch))
    return ops.move_axis(ops.reshape(result, ops.replaced(node.shape, axis, m.items, x.dims[1])), axis, 0)


@maps(prims.LAYER)
def _layer(m: Mapper, node: Node) -> Node:
    x, *others = node.inputs
    is_by_rows = node.attrs["free_axes"] and node.attrs["carriers"] == (0,) and not any(y in m for y in others)
    if node.attrs["name"] == "foreign" and not (is_by_rows and getattr(node.attrs["call"], "takes_any_rows", False)):
        problem = f"The operator {node.attrs['call'].function} has no rule for a batch of any size."
        raise Unsupported(problem, _FIXED_BATCH, node.line)
    if any(other in m for other in others):  # a norm whose scale or shift the model computes
        plain = [ops.full(other.dims, value, other.dtype) for other, value in zip(others, (1, 0), strict=True)]
        scale, shift = (m.stacked(other, node.rank) for other in others)
        return ops.add(ops.mul(_with_first_axis(m, node, x, plain), scale), shift)
    if not node.attrs["free_axes"]:
        return _with_first_axis(m, node, x, others)
    return remake(node, [m.folded(x), *others], _folded_shape(m, node))


def _with_first_axis(m: Mapper, node: Node, x: Node, others: list[Node]) -> Node:
    attrs = {**node.attrs, "free_axes": node.attrs["free_axes"] + 1}
    return make(node.op, [m.stacked(x), *others], (m.items, *node.dims), node.dtype, **attrs)
