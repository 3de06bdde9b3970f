"""Reads and writes by index and by mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stillgraph.exporters.lowering.arithmetic import floor_divide
from stillgraph.exporters.lowering.common import (
    Value,
    also_on_scalars,
    as_extent,
    as_node,
    axis_of,
    broadcast,
    broadcast_shape,
    checked_index,
    expand_to,
    is_nan,
    with_size,
)
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape, Size, as_size

_KINDS = {
    "sum": "sum",
    "add": "sum",
    "mean": "sum",
    "prod": "prod",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}


def _coordinates(mask: Node) -> list[Node]:
    places, found = ops.nonzero(ops.flatten(ops.cast(mask, torch.bool))), []
    for size in reversed(mask.shape[1:]):
        length = sizes.node(sizes.maximum(size, 1))
        found.append(ops.mod(places, length))
        places = ops.div(places, length)
    return [places, *reversed(found)]


@lowers("nonzero")
def nonzero(x: Node) -> Node:
    columns = _coordinates(x)
    return ops.stack(columns, 1) if x.shape else ops.full((columns[0].shape[0], 0), 0, torch.int64)


@lowers("nonzero_numpy")
def nonzero_numpy(x: Node) -> list[Node]:
    return _coordinates(x)


@lowers("where.default")
def where(condition: Node) -> list[Node]:
    return _coordinates(condition)


@lowers("nonzero_static")
def nonzero_static(x: Node, size: int, fill_value: int) -> Node:
    rows = nonzero(x)
    rows = ops.narrow(rows, 0, 0, sizes.minimum(rows.shape[0], size))
    return ops.pad(rows, [0, 0], (size, x.rank), fill_value)


@dataclass
class _Selection:
    """An advanced index as one index into one axis of a rearranged tensor."""

    table: Node
    axis: int
    index: Node
    order: list[int]  # the permutation that was applied
    permuted: Shape

    def restored(self, table: Node) -> Node:
        return ops.permute(
            ops.reshape(table, self.permuted), sorted(range(len(self.order)), key=self.order.__getitem__)
        )


def _selection(x: Node, indices: Sequence[Node | None]) -> _Selection:
    parts: list[tuple[list[int], Node]] = []
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            for own in range(index.rank):
                index = with_size(index, own, x.shape[axis + own], "a mask does not match the tensor's shape")
            parts.append((list(range(axis, axis + index.rank)), ops.nonzero(ops.flatten(ops.cast(index, torch.bool)))))
            axis += index.rank
            continue
        if index is not None:
            parts.append(([axis], checked_index(index, x.shape[axis])))
        axis += 1
    axes = [axis for spanned, _ in parts for axis in spanned]
    flat, *others = broadcast(*(index for _, index in parts))
    for (spanned, _), index in zip(parts[1:], others, strict=True):
        flat = ops.add(ops.mul(flat, sizes.node(sizes.product(x.shape[a] for a in spanned))), index)
    is_adjacent = axes == list(range(axes[0], axes[-1] + 1))
    order = list(range(x.rank)) if is_adjacent else [*axes, *(a for a in range(x.rank) if a not in axes)]
    x, first = ops.permute(x, order), order.index(axes[0])
    merged = (
        *x.shape[:first],
        sizes.product(x.shape[first : first + len(axes)]),
        *x.shape[first + len(axes) :],
    )
    return _Selection(ops.reshape(x, merged), first, flat, order, x.shape)


@lowers("index.Tensor _unsafe_index")
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    selection = _selection(x, indices)
    return ops.gather(selection.table, selection.index, selection.axis)


def put_rows(x: Node, index: Node, rows: Node, axis: int, kind: str = "set") -> Node:
    """Writes whole slices of `axis`; `index` is a vector."""
    mask = index.inputs[0] if index.op is prims.NONZERO else None
    if (
        mask is None
        or mask.shape[0] != x.shape[axis]
        or index.shape[0] != ops.count(mask)
        or kind not in ("set", "sum")
    ):
        return ops.scatter(x, ops.expand(ops.along(index, axis, x.rank), rows.shape), rows, axis, kind)
    # No two indices are equal, so each row can fetch its update.
    source = ops.filtered_index(mask, ops.iota(mask.shape[0]))
    update = ops.gather(rows, source, axis)
    return ops.where(ops.along(mask, axis, x.rank), update if kind == "set" else ops.add(x, update), x)


@lowers("index_put _unsafe_index_put")
def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    at = _selection(x, indices)
    shape = ops.replaced(at.table.shape, at.axis, *at.index.shape)
    while values.rank > len(shape):
        values = ops.squeeze(with_size(values, 0, 1, "sizes do not match"), 0)
    flat = ops.flatten(at.index)
    rows = ops.reshape(
        expand_to(ops.cast(values, x.dtype), shape), ops.replaced(at.table.shape, at.axis, flat.shape[0])
    )
    return at.restored(put_rows(at.table, flat, rows, at.axis, "sum" if accumulate else "set"))


@lowers("_index_put_impl")
def index_put_impl(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool, unsafe: bool) -> Node:
    return index_put(x, indices, values, accumulate)


@lowers("masked_select")
def masked_select(x: Node, mask: Node) -> Node:
    x, mask = broadcast(x, mask)
    shape = ops.broadcast_shape([x.shape, mask.shape])
    return ops.gather(ops.flatten(ops.expand(x, shape)), ops.nonzero(ops.flatten(ops.expand(mask, shape))), 0)


@lowers("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    x = expand_to(x, broadcast_shape([x.shape, mask.shape]))
    places, source = ops.nonzero(ops.flatten(expand_to(mask, x.shape))), ops.flatten(source)
    require(sizes.less_equal(places.shape[0], source.shape[0]), "masked_scatter has too few values")
    return ops.reshape(put_rows(ops.flatten(x), places, ops.narrow(source, 0, 0, places.shape[0]), 0), x.shape)


@lowers("index_select.default")
def index_select(x: Node, dim: int, index: Node) -> Node:
    axis = axis_of(dim, x.rank)
    places = checked_index(ops.flatten(index), x.shape[axis] if x.shape else 1, wraps=False)
    return ops.gather(x, places, axis) if x.shape else x


@lowers("embedding")
def embedding(weight: Node, indices: Node) -> Node:
    return ops.gather(weight, checked_index(indices, weight.shape[0], wraps=False), 0)


@lowers("take")
def take(x: Node, index: Node) -> Node:
    return ops.gather(ops.flatten(x), checked_index(index, sizes.product(x.shape)), 0)


@lowers("put.default")
def put(x: Node, index: Node, source: Node, accumulate: bool) -> Node:
    places = ops.flatten(index)
    values = with_size(ops.flatten(source), 0, places.shape[0], "the source does not match the indices")
    return ops.reshape(index_put(ops.flatten(x), [places], values, accumulate), x.shape)


def _require_within(index: Node, other: Node, skipped: int | None) -> None:
    if index.rank != other.rank:
        raise RuntimeError("Index tensor must have the same number of dimensions as the other tensors")
    is_empty = sizes.equal(sizes.product(index.shape), 0)
    for axis in set(range(index.rank)) - {skipped}:
        if not sizes.at_most(index.shape[axis], other.shape[axis]):
            fits = sizes.less_equal(index.shape[axis], other.shape[axis])
            require(ops.either(fits, is_empty), "an index tensor is larger than the tensor it addresses")


def _at_least_vector(x: Node) -> Node:
    return x if x.shape else ops.unsqueeze(x, 0)


@lowers("gather.default")
def gather(x: Node, dim: int, index: Node) -> Node:
    if 0 in index.shape:
        return ops.full(index.shape, 0, x.dtype)
    axis, table, places = axis_of(dim, x.rank), _at_least_vector(x), _at_least_vector(index)
    _require_within(places, table, axis)
    return ops.reshape(ops.gather_elements(table, checked_index(places, table.shape[axis], False), axis), index.shape)


@lowers("take_along_dim")
def take_along_dim(x: Node, indices: Node, dim: int | None) -> Node:
    if dim is None:
        return gather(ops.flatten(x), 0, ops.flatten(indices))
    axis = axis_of(dim, x.rank)
    pairs = list(zip(x.shape, indices.shape, strict=True))
    shape = tuple(n if m == 1 else m for m, n in pairs)
    places = expand_to(checked_index(indices, x.shape[axis]), ops.replaced(shape, axis, indices.shape[axis]))
    return ops.gather_elements(expand_to(x, ops.replaced(shape, axis, x.shape[axis])), places, axis)


def _scattered(x: Node, axis: int, index: Node, src: Node, reduce: str | None, include_self: bool) -> Node:
    kind = _KINDS[reduce] if reduce else "set"
    if x.dtype == torch.bool and reduce:
        as_numbers = _scattered(ops.cast(x, torch.int32), axis, index, ops.cast(src, torch.int32), reduce, include_self)
        return ops.cast(as_numbers, torch.bool)
    if not include_self:
        x = ops.scatter(x, index, ops.full(index.shape, prims.identity_of(kind, x.dtype), x.dtype), axis)
    result = ops.scatter(x, index, src, axis, kind)
    if kind in ("max", "min") and x.is_float:  # runtimes drop NaN here
        has_nan = ops.scatter(ops.cast(is_nan(x), x.dtype), index, ops.cast(is_nan(src), x.dtype), axis, "max")
        return ops.where(ops.lt(0, has_nan), torch.nan, result)
    if reduce != "mean":
        return result
    start = ops.full(x.shape, int(include_self), x.dtype)
    hits = ops.maximum(ops.scatter(start, index, ops.full(index.shape, 1, x.dtype), axis, "sum"), 1)
    return ops.div(result, hits) if x.is_float else floor_divide(result, hits)


@lowers("scatter scatter_reduce")
def scatter(
    x: Node,
    dim: int,
    index: Node,
    src: Node | None = None,
    value: Value = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if 0 in index.shape:
        return x
    axis, table, index = axis_of(dim, x.rank), _at_least_vector(x), _at_least_vector(index)
    src = ops.expand(as_node(value, x.dtype), index.shape) if src is None else _at_least_vector(src)
    _require_within(index, table, axis)
    _require_within(index, src, None)
    for own, size in enumerate(index.shape):
        src = ops.narrow(src, own, 0, size)
    places = checked_index(index, table.shape[axis], wraps=False)
    return ops.reshape(_scattered(table, axis, places, src, reduce, include_self), x.shape)


lowers("scatter_add")(functools.partial(scatter, reduce="sum"))


def _rows_for(x: Node, dim: int, index: Node, source: Node) -> tuple[Node, Node, int]:
    axis = axis_of(dim, x.rank)
    places, source = checked_index(ops.flatten(index), x.shape[axis], wraps=False), _at_least_vector(source)
    for own, size in enumerate(ops.replaced(x.shape, axis, places.shape[0])):
        source = with_size(source, own, size, "the source does not match the indices")
    return places, source, axis


@lowers("index_add.default")
@also_on_scalars
def index_add(x: Node, dim: int, index: Node, source: Node, alpha: Value = 1) -> Node:
    return put_rows(x, *_rows_for(x, dim, index, ops.mul(source, as_node(alpha, x.dtype))), "sum")


@lowers("index_copy.default")
@also_on_scalars
def index_copy(x: Node, dim: int, index: Node, source: Node) -> Node:
    return put_rows(x, *_rows_for(x, dim, index, source))


@lowers("index_reduce")
@also_on_scalars
def index_reduce(x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool) -> Node:
    places, rows, axis = _rows_for(x, dim, index, source)
    return _scattered(x, axis, ops.expand(ops.along(places, axis, x.rank), rows.shape), rows, reduce, include_self)


@lowers("index_fill")
@also_on_scalars
def index_fill(x: Node, dim: int, index: Node, value: Value) -> Node:
    return index_put(x, [*[None] * axis_of(dim, x.rank), ops.flatten(index)], as_node(value, x.dtype), False)


def _largest(x: Node, otherwise: int) -> Size:
    return ops.reduce(
        ops.concat([ops.full([1], otherwise, torch.int64), ops.cast(ops.flatten(x), torch.int64)], 0),
        "max",
        [0],
    )


@lowers("one_hot")
def one_hot(x: Node, num_classes: Size) -> Node:
    if num_classes == -1:
        require(sizes.less(0, sizes.product(x.shape)), "one_hot of nothing needs num_classes")
        num_classes = sizes.add(_largest(x, 0), 1)
    classes = as_extent(num_classes)
    return ops.cast(ops.eq(ops.unsqueeze(checked_index(x, classes, False), x.rank), ops.iota(classes)), torch.int64)


@lowers("bincount")
def bincount(x: Node, weights: Node | None, minlength: Size) -> Node:
    require(ops.invert(ops.any_of(ops.lt(x, 0))), "bincount of a negative number")
    length = as_extent(sizes.maximum(sizes.add(_largest(x, -1), 1), minlength))
    if weights is None:
        weights = ops.full(x.shape, 1, torch.int64)
    elif weights.dtype != torch.float32:
        weights = ops.cast(weights, torch.float64)
    weights = with_size(weights, 0, x.shape[0], "the weights do not match")
    return ops.scatter(ops.full([length], 0, weights.dtype), ops.cast(x, torch.int64), weights, 0, "sum")


def put_slice(base: Node, value: Node, axis: int, start: Size, step: int) -> Node:
    start, length, total = as_size(start), value.shape[axis], base.shape[axis]
    if isinstance(start, int) and isinstance(length, int) and isinstance(total, int) and step == 1:
        after = ops.narrow(base, axis, start + length, total - start - length)
        return ops.concat([ops.narrow(base, axis, 0, start), value, after], axis)
    offset = ops.sub(ops.iota(total), sizes.node(start))
    place = ops.div(ops.maximum(offset, 0), step)
    inside = ops.both(ops.le(0, offset), ops.lt(place, sizes.node(length)))
    if step > 1:
        inside = ops.both(inside, ops.eq(ops.mod(offset, step), 0))
    return ops.where(ops.along(inside, axis, base.rank), ops.gather(value, place, axis), base)
