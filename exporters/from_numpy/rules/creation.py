"""Makes arrays: of sizes from the data, of other arrays, and of lists."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_numpy import dtypes
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, cast, extents, is_weak, whole
from stillgraph.exporters.from_numpy.results import in_new_memory, is_in_order
from stillgraph.exporters.from_numpy.rules.registry import follows, only
from stillgraph.exporters.from_numpy.rules.shapes import at_least, expand_dims, in_c_order
from stillgraph.exporters.from_numpy.rules.ufuncs import apply
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import undisguised


def _copy(array: Array, order: Any) -> Array:
    is_ordered = order == "C" or (order != "F" and is_in_order(array))
    copy: Array = in_new_memory(array, is_ordered, gives_scalars=False)
    return copy


def _of_objects(items: Any) -> Any:
    """A real array that holds the items, if they are of different shapes or not all numbers."""
    if type(items) not in (list, tuple):
        return None
    is_mixed = any(item is None for item in items)
    if not is_mixed and not all(type(item) in (Array, np.ndarray) for item in items):
        return None
    if not is_mixed and all(item.shape == items[0].shape for item in items[1:]):
        return None
    if not is_mixed and all(item.shape[:1] == items[0].shape[:1] for item in items[1:]):
        raise Unsupported("This makes an array of objects from arrays that differ in a later axis.")
    held = np.empty(len(items), object)
    for place, item in enumerate(items):
        held[place] = item
    return held


@follows("array", gives="view", takes_objects=True)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    if dtype is not None and np.dtype(dtype) == dtypes.OBJECT and (held := _of_objects(object)) is not None:
        return held
    found = as_array(object, dtype)
    is_own = (found is object or isinstance(object, torch.Tensor)) and found.dtype == as_array(object).dtype
    if getattr(copy, "name", copy) in (True, "ALWAYS") or not is_own:
        found = _copy(found, order)
    elif order == "C":
        found = in_c_order(found)
    else:
        only(order=(order, None, "K"))
    return expand_dims(found, range(ndmin - found.ndim)) if found.ndim < ndmin else found


@follows("asarray asanyarray", gives="view", takes_objects=True)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@follows("ascontiguousarray", gives="view", takes_objects=True)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return at_least(1, array(a, dtype, copy=None, order="C"))


follows("copy", gives="view", takes_objects=True)(lambda a, order="K": array(a, order=order))
follows("ndarray.copy", gives="view", takes_objects=True)(lambda a, order="C": array(a, order=order))


@follows("astype ndarray.astype", gives="view", takes_objects=True)
def astype(a: Any, /, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    return array(a, np.dtype(dtype), copy=copy, order=order)


def _converted(kind: type, x: Any, /) -> Any:
    """`np.float32(x)`."""
    found = asarray(x, kind)
    return found if found.ndim else in_new_memory(found, is_ordered=True)


for _kind in numbers.NUMPY_KINDS:
    follows(_kind.__name__, gives="view")(functools.partial(_converted, _kind))


@follows("full", gives_scalars=False)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    is_cut = is_weak(fill_value) and undisguised(type(fill_value)) is float  # as an array's entries are
    fill = as_array(as_array(fill_value) if is_cut else fill_value, dtype)
    return fill.like(fill.tensor.expand([torch.empty(extent).shape[0] for extent in extents(shape)]))


@follows("full_like", gives_scalars=False)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    like = as_array(a)
    return full(like.shape if shape is None else shape, fill_value, like.dtype if dtype is None else dtype)


def _filled(value: int, shape: Any, dtype: Any = None) -> Array:
    return full(shape, value, np.dtype(dtype))


def _filled_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    return full_like(a, value, dtype, shape=shape)


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    follows(_name, gives_scalars=False)(functools.partial(_filled, _value))
    follows(f"{_name}_like", gives_scalars=False)(functools.partial(_filled_like, _value))


@follows("arange")
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    given = [as_array(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
    own = np.result_type(np.int64, *(x.dtype for x in given))
    first, last, stride = (cast(x, own).tensor.item() for x in given)
    count = numbers.apply("ceil", (last - first) / stride) if own.kind == "f" else -((first - last) // stride)
    dtype = own if dtype is None else np.dtype(dtype)
    if own.kind == "f" and (dtype.kind != "f" or any(x.dtype.kind == "f" and x.dtype != own for x in given)):
        raise Unsupported(
            "arange is followed with bounds that are ints or Python's floats.", "Convert them with float()."
        )
    origin, second = (as_array(x, dtype) for x in (first, first + stride))
    places = cast(Array(torch.arange(numbers.apply("max", count, 0))), dtype)
    if own.kind != "f" and type(first) is type(stride) is int and (first, stride) == (0, 1):
        return places
    return apply(np.add, origin, apply(np.multiply, places, apply(np.subtract, second, origin)))


@follows("linspace", limit="Between two numbers.")
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Array:
    span, count = apply(np.subtract, apply(np.multiply, stop, 1.0), start), whole(num)
    only(axes=(span.ndim, 0))
    places, first, last = torch.arange(count), as_array(start, span.dtype).tensor, as_array(stop, span.dtype).tensor
    step = span.tensor / torch.as_tensor(count - bool(endpoint)).clamp(min=1)
    found = places.to(step.dtype) * step + first
    found = torch.where((places == count - 1) & (places > 0), last, found) if endpoint else found
    is_whole = dtype is not None and np.dtype(dtype).kind in "iu"
    return as_array(Array(found.floor() if is_whole else found), dtype)


@follows("eye")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Array:
    rows, columns = torch.arange(whole(N)), torch.arange(whole(N if M is None else M))
    return cast(Array(rows[:, None] + whole(k) == columns), np.dtype(dtype))


follows("identity")(lambda n, dtype=None: eye(n, dtype=dtype))
