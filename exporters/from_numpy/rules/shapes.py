"""Views, and the functions that rearrange entries."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from stillgraph.exporters.from_numpy.array import CPU, Array
from stillgraph.exporters.from_numpy.converting import as_array, axes_of, blank, extents, whole
from stillgraph.exporters.from_numpy.results import in_new_memory
from stillgraph.exporters.from_numpy.rules.registry import follows, only, with_methods
from stillgraph.exporters.from_numpy.rules.subscripts import along, subscript
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.rewrites.ir import ops, sizes

views = functools.partial(follows, gives="view", takes_objects=True)
copies = functools.partial(follows, gives_scalars=False, takes_objects=True)

_LISTS: Any = type(np.meshgrid([]))  # tuples, from NumPy 2 on

views("shape", may_give_tensors=False)(lambda a: as_array(a).shape)
views("iscomplexobj", may_give_tensors=False)(lambda x: False)
follows("result_type", may_give_tensors=False)(lambda *given: np.result_type(*map(blank, given)))
views("ndim", may_give_tensors=False)(lambda a: as_array(a).ndim)
views("size", may_give_tensors=False)(
    lambda a, axis=None: as_array(a).size if axis is None else as_array(a).shape[axis]
)


def in_c_order(array: Array) -> Array:
    """The array itself if its entries lie so, and else a copy."""
    if not array.reversed_axes:
        tensor = array.tensor.contiguous()
        return array if tensor is array.tensor else Array(tensor, array.dtype)
    return _copy_unless(array, [array.tensor.stands_for.chain.shape[axis] for axis in array.reversed_axes])


def _copy_unless(array: Array, lengths: list[Any]) -> Array:
    """Eager has a view if none of the lengths is above 1. Then a write to either is flagged or refused."""
    with oracle.building():
        view, copy = array.tensor.stands_for, Traced.holding(array.tensor.stands_for.node, CPU)
        shared = functools.reduce(ops.both, [sizes.less_equal(length, 1) for length in lengths])
        if shared.bounds[1]:
            view.memory.pair_with(copy.stands_for.memory, shared)
    return Array(copy, array.dtype)


@views("reshape")
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Array:
    only(order=(order, "C"))
    array, wanted = as_array(a), extents(newshape if shape is None else shape)
    if array.reversed_axes:
        if array.ndim == 1 and [n for n in wanted if type(n) is not int or n != 1] == [-1]:
            return subscript(array, tuple(slice(None) if extent == -1 else None for extent in wanted))  # type: ignore[no-any-return]
        array = _copy_unless(array, [1])
    return array.like(array.tensor.reshape(wanted))


@views("ndarray.reshape")
def reshape_method(a: Any, /, *shape: Any, order: str = "C") -> Array:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@views(with_methods("ravel"))
def ravel(a: Any, order: str = "C") -> Array:
    only(order=(order, "C"))
    array = in_c_order(as_array(a))
    return array.like(array.tensor.flatten().detach())


@copies("ndarray.flatten")
def flatten(a: Any, /, order: str = "C") -> Array:
    only(order=(order, "C"))
    return along(a, None)[0]


@views("ndarray.view", limit="Of the same dtype.")
def view(a: Any, /) -> Any:
    return subscript(a, ...)


@views("transpose permute_dims")
def transpose(a: Any, axes: Any = None) -> Array:
    array = as_array(a)
    order = list(range(array.ndim))[::-1] if axes is None else axes_of(axes, array.ndim)
    reversed_axes = frozenset(order.index(axis) for axis in array.reversed_axes)
    return Array(array.tensor.permute(order), array.dtype, reversed_axes, array.is_read_only)


@views("ndarray.transpose")
def transpose_method(a: Any, /, *axes: Any) -> Array:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@views(with_methods("swapaxes"))
def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    first, second = axes_of((axis1, axis2), (array := as_array(a)).ndim)
    return transpose(array, [{first: second, second: first}.get(axis, axis) for axis in range(array.ndim)])


@views("moveaxis")
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    array = as_array(a)
    moved = dict(zip(axes_of(destination, array.ndim), axes_of(source, array.ndim), strict=True))
    others = (axis for axis in range(array.ndim) if axis not in moved.values())
    return transpose(array, [moved[axis] if axis in moved else next(others) for axis in range(array.ndim)])


@views("expand_dims")
def expand_dims(a: Any, axis: Any) -> Any:
    rank = (array := as_array(a)).ndim + len(extents(axis))
    return subscript(array, (*(None if at in axes_of(axis, rank) else slice(None) for at in range(rank)), ...))


@views(with_methods("squeeze"), limit="Without `axis`, a data-dependent axis that may be 1 is a branch.")
def squeeze(a: Any, axis: Any = None) -> Any:
    array = as_array(a)
    axes = [at for at in axes_of(axis, array.ndim) if axis is not None or array.shape[at] == 1]
    for place in axes:
        require_all(array.shape[place] == 1, "an axis to squeeze out has not one entry")
    return subscript(array, (*(0 if at in axes else slice(None) for at in range(array.ndim)), ...))


def at_least(rank: int, a: Any, /) -> Any:
    array = as_array(a)
    if array.ndim >= rank:
        return array
    return expand_dims(array, [[0], [0, 2], [2]][array.ndim] if rank == 3 and array.ndim else range(rank - array.ndim))


for _rank in (1, 2, 3):
    views(f"atleast_{_rank}d")(functools.partial(at_least, _rank))


@views("broadcast_to")
def broadcast_to(array: Any, shape: Any) -> Array:
    given, wanted = as_array(array), extents(shape)
    for extent in wanted:
        require_all(extent >= 0, "a size is negative")
    reversed_axes = frozenset(axis + len(wanted) - given.ndim for axis in given.reversed_axes)
    return Array(given.tensor.expand(wanted), given.dtype, reversed_axes, is_read_only=True)


@views("flip")
def flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, (array := as_array(m)).ndim)
    return subscript(array, tuple(slice(None, None, -1 if at in axes else 1) for at in range(array.ndim)))


views("flipud")(lambda m: flip(m, 0))
views("fliplr")(lambda m: flip(m, 1))


@views("rot90")
def rot90(m: Any, k: Any = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    turned = subscript(m, ...)
    for _ in range(int(whole(k)) % 4):
        turned = swapaxes(flip(turned, axes[1]), *axes)
    return turned


@views(with_methods("diagonal"))
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    array = as_array(a)
    return Array(array.tensor.diagonal(offset, axis1, axis2), array.dtype, is_read_only=True)


@views("diag")
def diag(v: Any, k: int = 0) -> Any:
    if (array := as_array(v)).ndim == 2:
        return diagonal(array, k)
    (length,) = array.shape
    places = torch.arange(length + abs(k))
    entries = torch.nn.functional.pad(array.tensor, (max(k, 0), max(-k, 0)))
    found = torch.where(places[:, None] + k == places, entries, entries.new_zeros(()))
    return in_new_memory(Array(found, array.dtype), is_ordered=True)


def _triangle(function: Any, m: Any, k: int = 0) -> Array:
    array = as_array(m)
    return array.like(function(array.tensor.expand(*array.shape * 2) if array.ndim == 1 else array.tensor, k))


copies("triu")(functools.partial(_triangle, torch.triu))
copies("tril")(functools.partial(_triangle, torch.tril))


@copies("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    array = as_array(a)
    if axis is None:
        return array.like(array.tensor.flatten().roll(sum(extents(shift))).reshape(array.shape))
    shifts, axes = extents(shift), axes_of(axis, array.ndim)
    count = max(len(shifts), len(axes))
    return array.like(array.tensor.roll(shifts * (count // len(shifts)), axes * (count // len(axes))))


@copies("tile")
def tile(A: Any, reps: Any) -> Array:
    array, times = as_array(A), extents(reps)
    return array.like(array.tensor.repeat([1] * (array.ndim - len(times)) + times))


@copies(with_methods("repeat"))
def repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    (array, axis), times = along(a, axis), as_array(repeats)
    return array.like(array.tensor.repeat_interleave(times.tensor.long() if times.ndim else whole(times), axis))


@copies("meshgrid")
def meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    only(indexing=(indexing, "xy", "ij"))
    vectors = [along(x, None)[0] for x in xi]
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else list(range(len(xi)))
    shape = [vectors[place].size for place in axes]
    columns = (x.tensor[(..., *[None] * (len(xi) - 1 - axis))] for x, axis in zip(vectors, axes, strict=True))
    return _LISTS(x.like(column.expand(shape)) for x, column in zip(vectors, columns, strict=True))


def _source_of(places: torch.Tensor, length: Any, mode: str) -> torch.Tensor:
    """For places before, in and after an axis, the entry that each repeats."""
    if mode in ("edge", "wrap"):
        return places.clamp(0, length - 1) if mode == "edge" else places % length
    period = torch.as_tensor(2 * length - (2 if mode == "reflect" else 0)).clamp(min=1)
    turn = places % period
    return torch.minimum(turn, period - turn - (0 if mode == "reflect" else 1))


def _is_padded(widths: tuple[Any, Any]) -> bool:
    return any(type(width) is not int or width for width in widths)


def padded(array: Array, widths: list[tuple[Any, Any]], mode: str, fill: Any = 0) -> Array:
    """`fill` is a tensor that broadcasts to the result."""
    tensor: torch.Tensor = array.tensor
    for before, after in widths:
        require_all((before >= 0) & (after >= 0), "a width to pad by is negative")
    if mode == "constant":
        sides = [side for pair in widths[::-1] for side in pair]
        if not isinstance(fill, torch.Tensor):
            return array.like(torch.nn.functional.pad(tensor, sides, value=fill))
        shape = [extent if _is_padded(pair) else 1 for extent, pair in zip(array.shape, widths, strict=True)]
        kept = tensor.new_ones(shape, dtype=torch.bool)
        return array.like(
            torch.where(torch.nn.functional.pad(kept, sides), torch.nn.functional.pad(tensor, sides), fill)
        )
    for axis, ((before, after), length) in enumerate(zip(widths, array.shape, strict=True)):
        if _is_padded((before, after)):
            places = torch.arange(before + length + after) - before
            tensor = tensor.index_select(axis, _source_of(places, length, mode))
    return array.like(tensor)


@copies(
    "pad", takes_objects=False, limit="The modes `constant` (one value), `edge`, `wrap`, `reflect` and `symmetric`."
)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    given, fill = as_array(array), as_array(constant_values)
    only(mode=(mode, "constant", "edge", "wrap", "reflect", "symmetric"), values=(fill.ndim, 0))
    pairs = [pad_width] if as_array(pad_width).ndim < 2 else list(pad_width)
    widths = [(extents(pair)[0], extents(pair)[-1]) for pair in pairs] * (given.ndim if len(pairs) == 1 else 1)
    is_plain = type(constant_values) in (bool, int) or (type(constant_values) is float and given.dtype.kind == "f")
    return padded(given, widths, mode, constant_values if is_plain else as_array(fill, given.dtype).tensor)
