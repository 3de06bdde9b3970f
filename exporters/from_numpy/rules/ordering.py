"""Sorting, searching and sets. NaN sorts last, as in torch."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, extents, promoted, whole
from stillgraph.exporters.from_numpy.rules.registry import follows, only, with_methods
from stillgraph.exporters.from_numpy.rules.subscripts import along, assign
from stillgraph.exporters.lowering.composing import require_all, unrolled

_MOST_COLUMNS = 64  # of rows that are sorted as wholes


def _keys(array: Array) -> Tensor:
    return array.tensor.to(torch.int32) if array.dtype.kind == "b" else array.tensor


@follows(with_methods("argsort"), takes_objects=True, keeps_order=False)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    array, axis = along(a, axis if as_array(a).ndim else None)
    is_stable = bool(stable) or kind in ("stable", "mergesort")
    return Array(_keys(array).argsort(dim=axis, stable=is_stable))


@follows("sort", takes_objects=True)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    array, axis = along(a, axis)
    return array.like(_keys(array).sort(dim=axis).values.to(array.tensor.dtype))


@follows("ndarray.sort", gives="nothing")
def sort_in_place(a: Array, /, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    assign(a, ..., sort(a, axis))


def _partition(rule: Any, a: Any, kth: Any, axis: Any = -1) -> Any:
    """NumPy leaves the order within each part open, so a sort is one of its answers."""
    array, axis = along(a, axis)
    for place in extents(kth):
        is_within = (place >= -array.shape[axis]) & (place < array.shape[axis])
        require_all(is_within | (array.size == 0), "kth is out of bounds")
    return rule(array, axis)


_SORTS_WHOLLY = "Both parts come sorted."
follows("partition", limit=_SORTS_WHOLLY)(functools.partial(_partition, sort))
follows(with_methods("argpartition"), keeps_order=False, limit=_SORTS_WHOLLY)(functools.partial(_partition, argsort))


def _order_by(columns: list[Tensor]) -> Tensor:
    """The last decides first."""
    order = columns[0].argsort(stable=True)
    for column in columns[1:]:
        order = order[column[order].argsort(stable=True)]
    return order


@follows("lexsort", limit="Of vectors.")
def lexsort(keys: Any) -> Array:
    columns = [as_array(key) for key in keys]
    only(axes=({column.ndim for column in columns}, {1}))
    for column in columns:
        require_all(column.size == columns[0].size, "all keys need to be the same shape")
    return Array(_order_by(list(map(_keys, columns))))


@follows(with_methods("nonzero"), keeps_order=False)
def nonzero(a: Any) -> tuple[Array, ...]:
    if not (mask := as_array(a, bool)).ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    return tuple(map(Array, mask.tensor.nonzero(as_tuple=True)))


follows("flatnonzero")(lambda a: nonzero(along(a, None)[0])[0])
follows("argwhere", keeps_order=False)(lambda a: Array(as_array(a, bool).tensor.nonzero()))


@follows(with_methods("searchsorted"), limit="An array that is not sorted, or holds NaN, is flagged.")
def searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    only(side=(side, "left", "right"))
    ranked, values = map(_keys, promoted([as_array(a), as_array(v)]))
    is_sorted = (ranked[:-1] <= ranked[1:]).all() & ~ranked.isnan().any()
    require_all(is_sorted, "the array to search in is not sorted, or holds NaN", "range")
    places = torch.searchsorted(ranked.contiguous(), values.flatten(), side=side).reshape(values.shape)
    return Array(torch.where(values.isnan(), ranked.shape[0], places) if values.is_floating_point() else places)


@follows("digitize", limit="Falling bins are flagged.")
def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    return searchsorted(bins, x, "left" if right else "right")


@follows("bincount")
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    if (values := as_array(x)).dtype.kind == "f":
        raise TypeError("Cannot cast floats to int64 according to the rule 'safe'")
    shares = None if weights is None or values.size == 0 else as_array(weights, np.float64).tensor
    return Array(torch.bincount(values.tensor.long(), shares, whole(minlength)))


@follows("unique", limit=f"With `axis`, rows of a fixed length up to {_MOST_COLUMNS}. NaN in them is flagged.")
def unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: Any = None
) -> Any:
    array, place = along(ar, axis)
    rows = array.tensor.movedim(place, 0)
    table = _keys(array).movedim(place, 0)[..., None].flatten(1)
    if array.ndim > 1:
        require_all(~table.isnan(), "a row holds NaN", "range")
    order = _order_by([table[:, at] for at in reversed(range(unrolled(table.shape[1], _MOST_COLUMNS, "A row")))])
    places, ranked = torch.arange(rows.shape[0]), table[order]
    previous = ranked[(places - 1).clamp(min=0)]
    is_first = ((ranked != previous) & ~(ranked.isnan() & previous.isnan())).any(1) | (places == 0)
    first, runs = order[is_first], is_first.cumsum(0) - 1
    found = [array.like(rows[first].movedim(0, place)), *[Array(first)] * bool(return_index)]
    if return_inverse:
        inverse = runs.scatter(0, order, runs)
        keeps_shape = axis is None and np.unique([[0]], return_inverse=True)[1].ndim == 2  # from NumPy 2 on
        found.append(Array(inverse.reshape(as_array(ar).shape) if keeps_shape else inverse))
    if return_counts:
        found.append(Array(torch.zeros_like(first).scatter_add(0, runs, torch.ones_like(runs))))
    return tuple(found) if found[1:] else found[0]


@follows("isin", gives_scalars=False)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    values, tests = map(_keys, promoted([as_array(element), as_array(test_elements)]))
    return Array(torch.isin(values, tests, invert=bool(invert)))


@follows("union1d")
def union1d(ar1: Any, ar2: Any) -> Any:
    first, second = promoted([along(ar1, None)[0], along(ar2, None)[0]])
    return unique(first.like(torch.cat([first.tensor, second.tensor])))


@follows("intersect1d")
def intersect1d(ar1: Any, ar2: Any) -> Array:
    values = unique(promoted([as_array(ar1), as_array(ar2)])[0])
    return Array(values.tensor[isin(values, ar2).tensor], values.dtype)


@follows("setdiff1d")
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    values = along(ar1, None)[0] if assume_unique else unique(ar1)
    return Array(values.tensor[isin(values, ar2, invert=True).tensor], values.dtype)


@follows("setxor1d")
def setxor1d(ar1: Any, ar2: Any) -> Array:
    first, second = promoted([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)])
    return sort(first.like(torch.cat([first.tensor, second.tensor])))
