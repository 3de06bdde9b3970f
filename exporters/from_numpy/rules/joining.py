"""Joins arrays, splits them, and adds or removes entries."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, axis_of, cast, extents, in_common, promoted, whole
from stillgraph.exporters.from_numpy.dtypes import held_as
from stillgraph.exporters.from_numpy.results import in_new_memory, is_in_order
from stillgraph.exporters.from_numpy.rules.registry import follows, only
from stillgraph.exporters.from_numpy.rules.shapes import at_least, expand_dims, moveaxis, transpose
from stillgraph.exporters.from_numpy.rules.subscripts import along, subscript
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values.stand_ins import Column, is_data_list
from stillgraph.exporters.lowering.composing import require_all

joins = functools.partial(follows, takes_objects=True, gives_scalars=False)


def _stacked(arrays: Any) -> Array | None:
    """All along a first axis, if they come as one array or as a list whose length depends on the data."""
    column = arrays.as_columns() if is_data_list(arrays) else None
    if isinstance(column, Column) and not column.is_ragged:
        arrays = Array(column.entries.to(held_as(column.dtype)), column.dtype)
    if type(arrays) is not Array:
        return None
    require_all(arrays.shape[0] > 0, "there is no array to join")
    return arrays


@joins("concatenate concat")
def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Array:
    column = arrays.as_columns() if is_data_list(arrays) else None
    if isinstance(column, Column) and column.is_ragged and axis == 0 and dtype is None:
        require_all(arrays.length_from_data() > 0, "there is no array to join")
        return Array(column.entries, column.dtype)
    if axis is not None and (whole_list := _stacked(arrays)) is not None:
        place = axis_of(axis, whole_list.ndim - 1)
        return as_array(whole_list.like(whole_list.tensor.movedim(0, place).flatten(place, place + 1)), dtype)
    parts = [along(part, None)[0] if axis is None else as_array(part) for part in arrays]
    if len({part.ndim for part in parts}) != 1:
        raise ValueError("all the input arrays must have same number of dimensions")
    if dtype is not None and not all(np.can_cast(part.dtype, dtype, "same_kind") for part in parts):
        raise TypeError("Cannot cast according to the rule 'same_kind'")
    parts = promoted(parts) if dtype is None else [cast(part, np.dtype(dtype)) for part in parts]
    return parts[0].like(torch.cat([part.tensor for part in parts], axis_of(axis or 0, parts[0].ndim)))


@joins("stack")
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    if (whole_list := _stacked(arrays)) is not None:
        return as_array(moveaxis(whole_list, 0, axis), dtype)
    return concatenate([expand_dims(part, axis) for part in arrays], axis, dtype=dtype)


def _of_rank(rank: int, tup: Any) -> tuple[Any, int]:
    """The arrays with at least that many axes, and how many the first has."""
    column = tup.as_columns() if is_data_list(tup) else None
    if isinstance(column, Column) and column.is_ragged and column.entries.dim() >= rank:
        return tup, column.entries.dim()
    if rank < 3 and (whole_list := _stacked(tup)) is not None:
        whole_list = expand_dims(whole_list, range(1, rank + 2 - whole_list.ndim))
        return whole_list, whole_list.ndim - 1
    parts = [at_least(rank, part) for part in tup]
    return parts, parts[0].ndim if parts else 0


@joins("vstack row_stack")
def vstack(tup: Any, *, dtype: Any = None) -> Array:
    return concatenate(_of_rank(2, tup)[0], 0, dtype=dtype)


@joins("hstack")
def hstack(tup: Any, *, dtype: Any = None) -> Array:
    parts, rank = _of_rank(1, tup)
    return concatenate(parts, int(rank > 1), dtype=dtype)


@joins("dstack")
def dstack(tup: Any) -> Array:
    return concatenate(_of_rank(3, tup)[0], 2)


def _as_column(part: Any) -> Array:
    array = as_array(part)
    return transpose(at_least(2, array)) if array.ndim < 2 else array


@joins("column_stack")
def column_stack(tup: Any) -> Array:
    return concatenate(list(map(_as_column, tup)), 1)


@joins("append")
def append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate((arr, values), axis)


@joins("delete", keeps_order=False)
def delete(arr: Any, obj: Any, axis: Any = None) -> Array:
    array, axis = along(arr, axis)
    is_kept = Array(torch.ones(array.shape[axis], dtype=torch.bool))
    is_kept[list(obj) if type(obj) is tuple else obj] = False
    return array.like(array.tensor[(*[slice(None)] * axis, is_kept.tensor)])


@joins("insert", keeps_order=False, limit="At one place.")
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    only(places=(as_array(obj).ndim, 0))
    (array, axis), place = along(arr, axis), whole(obj)
    require_all((place >= -array.shape[axis]) & (place <= array.shape[axis]), "the place to insert at is out of bounds")
    added = as_array(values, array.dtype)
    added = moveaxis(expand_dims(added, range(array.ndim - added.ndim)), 0, axis)
    new = added.tensor.expand([added.shape[at] if at == axis else extent for at, extent in enumerate(array.shape)])
    before, after = (array.tensor[(*[slice(None)] * axis, part)] for part in (slice(place), slice(place, None)))
    return array.like(torch.cat([before, new, after], axis))


@follows("array_split", gives="view", takes_objects=True)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    array = as_array(ary)
    axis = axis_of(axis, array.ndim)
    if as_array(indices_or_sections).ndim:
        cuts = extents(indices_or_sections)
    else:
        each, longer = divmod(array.shape[axis], count := int(whole(indices_or_sections)))
        cuts = [each * piece + torch.sym_min(longer, piece) for piece in range(1, count)]
    return [subscript(array, (*[slice(None)] * axis, slice(*ends))) for ends in itertools.pairwise([None, *cuts, None])]


@follows("split", gives="view", takes_objects=True)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    if not as_array(indices_or_sections).ndim:
        is_even = as_array(ary).shape[axis] % whole(indices_or_sections) == 0
        require_all(is_even, "array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


follows("vsplit", gives="view")(lambda ary, indices_or_sections: split(ary, indices_or_sections))
follows("hsplit", gives="view")(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))


class _Joiner:
    """`np.r_` or `np.c_`, for arrays and numbers."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @entry
    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if any(isinstance(part, (slice, str)) for part in parts):
            raise Unsupported("np.r_ and np.c_ are followed only for arrays and numbers.", "Use np.concatenate().")
        tensors, dtype = in_common(*parts)
        arrays = [Array(tensor, dtype) for tensor in tensors]
        return in_new_memory(self._function(arrays), all(map(is_in_order, arrays)))


def _along_first(parts: list[Array]) -> Array:
    return concatenate([at_least(1, part) for part in parts])


def _along_last(parts: list[Array]) -> Array:
    return concatenate(list(map(_as_column, parts)), -1)


JOINERS = {id(np.r_): _Joiner(_along_first), id(np.c_): _Joiner(_along_last)}
