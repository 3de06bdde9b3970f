"""`a[key]`, `a[key] = value`, and the functions that take or put entries by their places."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_numpy.array import CPU, Array
from stillgraph.exporters.from_numpy.converting import as_array, as_operand, axis_of, blank, cast, whole
from stillgraph.exporters.from_numpy.dtypes import OBJECT
from stillgraph.exporters.from_numpy.results import in_new_memory, is_in_order
from stillgraph.exporters.from_numpy.rules.registry import RULES, Rule, follows, only, with_methods
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import is_data_list
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.exporters.lowering.pointwise import item
from stillgraph.exporters.lowering.shapes import select
from stillgraph.rewrites.ir import ops, sizes

aten: Any = torch.ops.aten


def _part(part: Any) -> Any:
    """None, the ellipsis, a slice, an int, or a tensor of indices or a mask."""
    if part is None or part is Ellipsis or type(part) is slice:
        return part
    if isinstance(part, Tensor) and not part.is_floating_point() and part.numel() == 1:
        return part.long().item()  # NumPy first asks for `__index__`
    if isinstance(part, (int, np.integer, torch.SymInt)) and type(part) is not bool:
        return whole(part)
    if is_data_list(part) and isinstance(column := part.as_subscript(), Tensor):
        return column
    array = as_array(part)
    if array.dtype.kind not in "biu" and not (isinstance(part, (list, tuple)) and array.size == 0):
        raise IndexError("only integers, slices, ellipsis, newaxis and integer or boolean arrays are valid indices")
    return array.tensor if array.dtype.kind == "b" else array.tensor.long()


def _width(part: Any) -> int:
    """How many axes it indexes."""
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return int(part is not None and part is not Ellipsis)


def reversed_along(tensor: Tensor, axis: int) -> Tensor:
    """A view, where torch's `flip` makes a copy."""
    assert isinstance(tensor, Traced)
    with oracle.building():
        view = tensor.stands_for
        length = view.chain.shape[axis]
        backward = ops.sub(sizes.node(sizes.sub(length, 1)), ops.iota(length))
        return Traced.over(view.memory, ops.gather(view.chain, backward, axis), CPU)


def _sliced(tensor: Tensor, axis: int, part: slice) -> tuple[Tensor, bool]:
    """With whether it runs backward."""
    start, stop = (None if bound is None else whole(bound) for bound in (part.start, part.stop))
    step = 1 if part.step is None else operator.index(whole(part.step))
    if step < 0:
        tensor, (start, stop) = reversed_along(tensor, axis), (None if x is None else -1 - x for x in (start, stop))
    is_whole = start is None and stop is None and abs(step) == 1
    return tensor if is_whole else aten.slice.Tensor(tensor, axis, start, stop, abs(step)), step < 0


@dataclass
class _Selection:
    view: Array  # that the slices and ints make
    indices: list[Tensor | None]  # what remains to index it
    is_entry: bool  # the key has an int for each axis, and nothing else


def _selection(array: Array, key: Any) -> _Selection:
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    spare = array.ndim - sum(map(_width, parts))
    if spare < 0 or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError("too many indices for array")
    places = [at for at, part in enumerate(parts) if not (part is None or part is Ellipsis or type(part) is slice)]
    has_tensors = any(isinstance(part, Tensor) for part in parts)
    # Beside an array an int counts as one, and where those stand apart, their axes come first.
    are_apart = has_tensors and places[-1] - places[0] >= len(places)
    between = [part for at, part in enumerate(parts) if are_apart and places[0] < at < places[-1] and at not in places]
    if not spare and len(between) == 1 and between[0] is Ellipsis:
        raise Unsupported("An ellipsis that stands for no axis parts two arrays of indices.", "Leave it out.")
    tensor: Any = aten.alias.default(array.tensor)
    backward = [axis in array.reversed_axes for axis in range(array.ndim)]
    indices: list[Tensor | None] = []
    axis = 0
    for part in parts:
        if part is None or (isinstance(part, Tensor) and not _width(part)):
            tensor = aten.unsqueeze.default(tensor, axis)
            backward.insert(axis, False)
            indices, axis = [*indices, None if part is None else part[None]], axis + 1
        elif part is Ellipsis:
            indices, axis = indices + [None] * spare, axis + spare
        elif type(part) is slice:
            tensor, turns = _sliced(tensor, axis, part)
            backward[axis] ^= turns
            indices, axis = [*indices, None], axis + 1
        elif isinstance(part, Tensor) or are_apart:
            indices, axis = [*indices, torch.as_tensor(part)], axis + _width(part)
        else:
            tensor = aten.select.int(tensor, axis, part)
            del backward[axis]
    while indices and indices[-1] is None:
        indices.pop()
    reversed_axes = frozenset(place for place, is_backward in enumerate(backward) if is_backward)
    view = Array(tensor, array.dtype, reversed_axes, array.is_read_only)
    return _Selection(view, indices, is_entry=len(places) == len(parts) and not view.ndim)


def subscript(a: Any, key: Any, /) -> Any:
    if type(a) is Array and a.ndim == 1 and type(key) is int and a.dtype != OBJECT:  # as loops do, and often
        with oracle.building():
            entry = item(select(a.tensor.stands_for.node, 0, key)).node
            return numbers.of_kind(numbers.number_of(entry), a.dtype.type)
    found = _selection(as_array(a), key)
    if not found.indices:
        return in_new_memory(found.view, is_ordered=True) if found.is_entry else found.view
    taken = Array(aten.index.Tensor(found.view.tensor, found.indices), found.view.dtype)
    is_ordered = found.indices[0] is not None and all(map(is_in_order, (found.view, *found.indices)))
    return in_new_memory(taken, is_ordered)


def _as_entries(value: Any, like: Array, is_entry: bool) -> Tensor:
    """A single number that does not fit the dtype raises, where an array's entries wrap round."""
    found = as_array(numbers.as_python(value) if like.dtype.kind == "i" else value, like.dtype)
    if is_entry and found.ndim and like.dtype.kind != "b" and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise ValueError("setting an array element with a sequence.")
    return found.tensor.clone()  # NumPy reads all before it writes


def assign(a: Any, key: Any, value: Any, /) -> None:
    array = as_array(a)
    if array.is_read_only:
        raise ValueError("assignment destination is read-only")
    found = _selection(array, key)
    entries, target = _as_entries(value, array, found.is_entry), found.view.tensor
    rank = aten.index.Tensor(target, found.indices).dim() if found.indices else target.dim()
    while entries.dim() > rank:
        require_all(entries.shape[0] == 1, "the value does not broadcast to the entries that it is assigned to")
        entries = entries[0]
    if found.indices:
        aten.index_put_.default(target, found.indices, entries)
    else:
        aten.copy_.default(target, entries)


_AS_THEY_ARE: dict[str, Any] = {"family": "subscripts", "takes_objects": True, "may_give_tensors": False}
RULES[id(operator.getitem)] = Rule(subscript, gives="view", **_AS_THEY_ARE)
RULES[id(operator.setitem)] = Rule(assign, gives="nothing", **_AS_THEY_ARE)


def _indices(given: Any) -> Tensor:
    array = as_array(given)
    if array.dtype.kind == "f" and not (isinstance(given, (list, tuple)) and array.size == 0):
        raise TypeError("Cannot cast floats to indices")
    return array.tensor.long()


def along(a: Any, axis: Any) -> tuple[Array, int]:
    """Without an axis, it is taken as a vector."""
    array = as_array(a)
    return (array.like(array.tensor.flatten()), 0) if axis is None else (array, axis_of(axis, array.ndim))


@follows(with_methods("take"))
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Array:
    only(mode=(mode, "raise", "clip"))
    (array, axis), places = along(a, axis), _indices(indices)
    places = places.clamp(0, array.shape[axis] - 1) if mode == "clip" else places
    return array.like(aten.index.Tensor(array.tensor, [*[None] * axis, places]))


@follows("compress")
def compress(condition: Any, a: Any, axis: Any = None) -> Array:
    return take(a, Array(as_array(condition, bool).tensor.nonzero().squeeze(1)), axis)


@follows("extract")
def extract(condition: Any, arr: Any) -> Array:
    return compress(along(condition, None)[0], arr)


def _key_along(array: Array, indices: Any, axis: int) -> tuple[Array, ...]:
    places = as_array(indices)
    if places.ndim != array.ndim or places.dtype.kind not in "iu":
        raise ValueError("`indices` must be integers, with as many axes as the array")
    ranges = (torch.arange(extent)[(..., *[None] * (array.ndim - 1 - at))] for at, extent in enumerate(array.shape))
    return tuple(places if at == axis else Array(own) for at, own in enumerate(ranges))


@follows("take_along_axis", gives_scalars=False)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array, axis = along(arr, axis)
    return subscript(array, _key_along(array, indices, axis))


@follows("put_along_axis", gives="nothing")
def put_along_axis(arr: Array, indices: Any, values: Any, axis: int) -> None:
    assign(arr, _key_along(arr, indices, axis_of(axis, arr.ndim)), values)


@follows("ndarray.fill", gives="nothing")
def fill(a: Array, value: Any, /) -> None:
    assign(a, ..., value)


@follows("copyto", gives="nothing")
def copyto(dst: Array, src: Any, *, where: Any = True) -> None:
    np.copyto(blank(dst), blank(as_operand(src)))  # raises for dtypes of different kinds
    assign(dst, ..., dst.like(torch.where(as_array(where, bool).tensor, as_array(src, dst.dtype).tensor, dst.tensor)))


@follows("fill_diagonal", gives="nothing", limit="One value, for a matrix.")
def fill_diagonal(a: Array, val: Any) -> None:
    only(axes=((a.ndim, as_array(val).ndim), (2, 0)))
    is_on_it = torch.arange(a.shape[0])[:, None] == torch.arange(a.shape[1])
    assign(a, Array(is_on_it), val)


@follows("ufunc.at", gives="nothing", target=1, limit="Of `add`, where the array's kind of number holds the terms.")
def at(ufunc: np.ufunc, a: Array, indices: Any, b: Any, /) -> None:
    found, added = _selection(a, indices), as_array(b)
    is_exact = added.dtype.kind in {"f": "fiub", "b": "b"}.get(a.dtype.kind, "iub")
    if ufunc is not np.add or not found.indices or not is_exact or a.is_read_only:
        raise Unsupported(f"numpy.{ufunc.__name__}.at is not followed with these arguments.")
    wide = a.dtype if a.dtype.kind in "fi" else np.dtype(np.int64)
    total = aten.index_put.default(cast(found.view, wide).tensor, found.indices, cast(added, wide).tensor, True)
    found.view.tensor.copy_(cast(Array(total), a.dtype).tensor)


@follows("unravel_index")
def unravel_index(indices: Any, shape: Any) -> tuple[Array, ...]:
    rest, found = _indices(indices), list[Array]()
    require_all(rest >= 0, "an index is negative")
    for extent in reversed([whole(extent) for extent in shape]):
        found.insert(0, Array(rest % extent))
        rest = rest // extent
    require_all(rest == 0, "an index is out of bounds")
    return tuple(found)
