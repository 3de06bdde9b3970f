"""Reductions and running totals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, axes_of, axis_of, blank, cast, in_dtype, whole, wrapped
from stillgraph.exporters.from_numpy.dtypes import DType
from stillgraph.exporters.from_numpy.rules.registry import follows, only, with_methods
from stillgraph.exporters.from_numpy.rules.ufuncs import apply
from stillgraph.exporters.lowering.composing import require_all

Reducer = Callable[..., Tensor]


def _in_last_axis(array: Array, axis: Any, keepdims: bool) -> tuple[Tensor, list[Any]]:
    """With all axes that are reduced as its last one, and the shape of the result."""
    axes = axes_of(axis, array.ndim)
    kept = [place for place in range(array.ndim) if place not in axes]
    shape = [1 if place in axes else extent for place, extent in enumerate(array.shape) if keepdims or place in kept]
    moved = array.tensor.permute([*kept, *axes])
    return moved.flatten(len(kept)) if axes else moved[..., None], shape


def _reduced(reducer: Reducer, array: Array, axis: Any, keepdims: bool) -> Tensor:
    """To torch no axes mean all, and to NumPy none."""
    axes = [] if not array.ndim and axis in (0, -1) else axes_of(axis, array.ndim)
    return reducer(array.tensor, axes, keepdim=bool(keepdims)) if axes else reducer(array.tensor[None], [0])


def _dtype_of(function: Any, array: Array, dtype: Any) -> DType:
    return np.asarray(function(blank(array), dtype=dtype)).dtype


def _product(x: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdim)
    return x


@follows(with_methods("sum"))
def sum_(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    array = as_array(a)
    dtype = _dtype_of(np.sum, array, dtype)
    terms = array if array.dtype.kind == "b" and dtype == np.int64 else cast(array, dtype)  # that sum is a count
    return wrapped(_reduced(torch.sum, terms, axis, keepdims), dtype)


@follows(with_methods("prod"))
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    dtype = _dtype_of(np.prod, array := as_array(a), dtype)
    return wrapped(_reduced(_product, cast(array, dtype), axis, keepdims), dtype)


def _floats(array: Array, dtype: Any) -> Array:
    dtype = _dtype_of(np.mean, array, dtype)
    if dtype.kind != "f":
        raise Unsupported("A mean or a spread in an integer dtype is not followed.")
    return cast(array, dtype)


@follows(with_methods("mean"))
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return Array(_reduced(torch.mean, _floats(as_array(a), dtype), axis, keepdims))


@follows(with_methods("var"))
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    array = _floats(as_array(a), dtype)
    squares = (array.tensor - mean(array, axis, keepdims=True).tensor).square()
    count = math.prod(array.shape[place] for place in axes_of(axis, array.ndim))
    freedom = in_dtype(count - ddof, np.dtype(np.float32 if array.itemsize < 8 else float)).clamp(min=0)
    return wrapped(sum_(Array(squares), axis, keepdims=keepdims).tensor / freedom, array.dtype)


@follows(with_methods("std"))
def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    return Array(var(a, axis, dtype, ddof=ddof, keepdims=keepdims).tensor.sqrt())


@follows("average")
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        means = mean(a, axis, keepdims=keepdims)
        require_all(means.size > 0, "NumPy divides by the number of averages")
        return means
    array, shares = as_array(a), as_array(weights)
    dtype = np.result_type(array.dtype, shares.dtype, *([] if array.dtype.kind == "f" else [np.float64]))
    if shares.ndim != array.ndim:
        shares = shares.like(shares.tensor[(..., *[None] * (array.ndim - 1 - axis_of(axis, array.ndim)))])
    for own, extent in zip(shares.shape, array.shape[array.ndim - shares.ndim :], strict=True):
        is_new_axis = type(own) is int and own == 1
        require_all(is_new_axis or own == extent, "the weights do not match the array")
    total = sum_(shares.like(shares.tensor.expand(array.shape)), axis, dtype, keepdims=keepdims)
    require_all(total.tensor != 0, "the weights sum to zero")
    return apply(np.true_divide, sum_(apply(np.multiply, array, shares, dtype=dtype), axis, keepdims=keepdims), total)


def _extreme(reducer: Reducer, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Array:
    array = as_array(a)
    if initial is None:
        return array.like(_reduced(reducer, array, axis, keepdims))
    rows, shape = _in_last_axis(array, axis, keepdims)
    first = as_array(initial, array.dtype).tensor.expand(*rows.shape[:-1], 1)
    return array.like(reducer(torch.cat([first, rows], -1), [-1]).reshape(shape))


amax = follows(f"amax {with_methods('max')}")(functools.partial(_extreme, torch.amax))
amin = follows(f"amin {with_methods('min')}")(functools.partial(_extreme, torch.amin))


@follows("ptp")
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return apply(np.subtract, amax(a, axis, keepdims=keepdims), amin(a, axis, keepdims=keepdims))


def _place(reducer: Reducer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    array = as_array(a)
    keys = array.tensor.to(torch.int32) if array.dtype.kind == "b" else array.tensor
    if axis is None or not array.ndim:
        return Array(reducer(keys.flatten(), 0).reshape([1] * array.ndim * keepdims))
    return Array(reducer(keys, axis_of(axis, array.ndim), keepdim=bool(keepdims)))


def _truth(reducer: Reducer, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return Array(_reduced(reducer, as_array(a, bool), axis, keepdims))


for _name in ("argmax", "argmin"):
    follows(with_methods(_name), takes_objects=True)(functools.partial(_place, getattr(torch, _name)))
any_ = follows(with_methods("any"))(functools.partial(_truth, torch.any))
all_ = follows(with_methods("all"))(functools.partial(_truth, torch.all))


@follows("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    counts = sum_(as_array(a, bool), axis, keepdims=keepdims)
    is_python_int = axis is None and not keepdims and isinstance(np.count_nonzero([]), int)  # up to NumPy 2.2
    return counts.tensor.item() if is_python_int else counts


def _without_nan(array: Array, fill: float) -> Array:
    return array.like(torch.where(array.tensor.isnan(), fill, array.tensor)) if array.dtype.kind == "f" else array


@follows("nansum")
def nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum_(_without_nan(as_array(a), 0), axis, keepdims=keepdims)


@follows("nanmean")
def nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    array = _floats(as_array(a), None)
    counts = sum_(Array(~array.tensor.isnan()), axis, keepdims=keepdims)
    return wrapped(nansum(array, axis, keepdims=keepdims).tensor / counts.tensor, array.dtype)


def _nan_extreme(rule: Any, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    found: Array = rule(_without_nan(array := as_array(a), worst), axis, keepdims=keepdims)
    if array.dtype.kind != "f":
        return found
    return Array(torch.where(all_(Array(array.tensor.isnan()), axis, keepdims=keepdims).tensor, math.nan, found.tensor))


follows("nanmax")(functools.partial(_nan_extreme, amax, -math.inf))
follows("nanmin")(functools.partial(_nan_extreme, amin, math.inf))


def _with_nan_of(rows: Tensor, found: Tensor) -> Tensor:
    return torch.where(rows.isnan().any(-1), math.nan, found)


@follows("median")
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    rows, shape = _in_last_axis(_floats(as_array(a), None), axis, keepdims)
    count = rows.shape[-1]
    ranked = torch.cat([rows.sort(-1).values, rows.new_full((*rows.shape[:-1], 1), math.nan)], -1)  # for no entries
    middle = torch.stack([ranked[..., (count - 1) // 2], ranked[..., count // 2]])
    found = torch.where(torch.as_tensor(count % 2 == 1), middle[0], middle.mean(0))
    return Array(_with_nan_of(rows, found).reshape(shape))


def _quantile(
    function: Any, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    only(method=(method, "linear"))
    array, shares = as_array(a), as_array(q, np.float64)
    dtype = np.asarray(function(blank(array), q if type(q) in (int, float) else blank(as_array(q)))).dtype
    rows, shape = _in_last_axis(cast(array, np.result_type(dtype, array.dtype)), axis, keepdims)
    parts = shares.tensor.flatten() / (100 if function is np.percentile else 1)
    require_all((parts >= 0) & (parts <= 1), "a quantile is out of range")
    require_all(rows.shape[-1] > 0, "a quantile of nothing")
    places = parts * (rows.shape[-1] - 1)
    ranked, below = rows.sort(-1).values.movedim(-1, 0), places.floor().long()
    low, high = ranked[below], ranked[(below + 1).clamp(max=rows.shape[-1] - 1)]
    if array.dtype.kind == "i":
        is_near = (high - low) <= np.iinfo(array.dtype).max
        require_all(is_near, "NumPy's difference of two neighbours wraps round", "range")
    step = (places - below).to(rows.dtype)[(..., *[None] * (rows.dim() - 1))]
    gap = (high - low).to(array.tensor.dtype) if array.dtype.kind == "f" else high - low
    found = torch.where(step >= 0.5, high - gap * (1 - step), low + gap * step)
    return wrapped(_with_nan_of(rows, found).reshape([*shares.shape, *shape]), dtype)


for _name in ("quantile", "percentile"):
    follows(_name, keeps_order=False, limit='`method="linear"`.')(functools.partial(_quantile, getattr(np, _name)))


def _running(name: str, a: Any, axis: Any = None, dtype: Any = None) -> Array:
    dtype = _dtype_of(getattr(np, name), array := as_array(a), dtype)
    tensor: torch.Tensor = cast(array, dtype).tensor
    tensor, axis = (tensor.flatten(), 0) if axis is None or not array.ndim else (tensor, axis_of(axis, array.ndim))
    return wrapped(getattr(torch, name)(tensor, axis), dtype)


for _name in ("cumsum", "cumprod"):
    follows(with_methods(_name))(functools.partial(_running, _name))


@follows("diff")
def diff(a: Any, n: Any = 1, axis: Any = -1) -> Array:
    array = as_array(a)
    before = (slice(None),) * axis_of(axis, array.ndim)
    for _ in range(whole(n)):
        later, earlier = (array.like(array.tensor[(*before, part)]) for part in (slice(1, None), slice(-1)))
        array = apply(np.not_equal if array.dtype.kind == "b" else np.subtract, later, earlier)
    return array


_REDUCTIONS: dict[np.ufunc, Any] = {np.add: sum_, np.multiply: prod, np.maximum: amax, np.minimum: amin}
_REDUCTIONS |= {np.logical_or: any_, np.logical_and: all_}


@follows("ufunc.reduce", limit="Of `add`, `multiply`, `maximum`, `minimum`, `logical_and` and `logical_or`.")
def reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
    if ufunc not in _REDUCTIONS:
        raise Unsupported(f"numpy.{ufunc.__name__}.reduce is not followed.")
    return _REDUCTIONS[ufunc](array, axis, keepdims=keepdims)


@follows("ufunc.accumulate", limit="Of `add`, `multiply`, `maximum` and `minimum`.")
def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0) -> Array:
    if ufunc in (np.add, np.multiply):
        return _running("cumsum" if ufunc is np.add else "cumprod", array, axis)
    if ufunc not in (np.maximum, np.minimum):
        raise Unsupported(f"numpy.{ufunc.__name__}.accumulate is not followed.")
    given, running = as_array(array), torch.cummax if ufunc is np.maximum else torch.cummin
    return given.like(running(given.tensor, axis_of(axis, given.ndim)).values)
