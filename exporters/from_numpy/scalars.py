"""The stand-ins for NumPy's scalars, such as `scores[0]` or `mask.sum()`.

They are numbers from the data, so that torch, `range` and merging take them as they take Python's. Their arithmetic is
NumPy's: it rounds or wraps to their dtype, and a division by zero does not raise.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from stillgraph.exporters.from_numpy.array import COMPARISONS, Dispatching, add_operators, call
from stillgraph.exporters.from_numpy.converting import is_weak, require_within
from stillgraph.exporters.from_numpy.dtypes import held_as, range_of
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import Disguised, is_asked_by_model, undisguised
from stillgraph.exporters.from_torch.values.symbolic import SymbolicNode
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node

_BASES = {bool: numbers.DataBool, int: numbers.DataInt, float: numbers.DataFloat}


class _Scalar(Dispatching):
    """What a scalar has of an array."""

    plain: Any
    shape, ndim, size = (), 0, 1
    dtype = property(lambda self: np.dtype(self.plain))
    itemsize = nbytes = property(lambda self: self.dtype.itemsize)
    real = T = property(lambda self: self)

    def item(self) -> Any:
        return numbers.as_python(self)

    tolist = item

    def __getitem__(self, key: Any) -> Any:
        return call(np.asarray, self)[key]

    __iter__ = None

    def __str__(self) -> str:
        return format(self, "")

    @entry
    def __round__(self, digits: Any = None) -> Any:
        return numbers.apply("round", self) if digits is None else call(np.round, self, digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and is_asked_by_model() and callable(getattr(np.ndarray, name, None)):
            return functools.partial(_method, name, self)
        return super().__getattr__(name)  # type: ignore[misc]


add_operators(_Scalar)


@entry
def _method(name: str, number: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call(getattr(np.ndarray, name), call(np.asarray, number), *args, **kwargs)
    return result[()] if getattr(result, "ndim", None) == 0 else result


def _no_index(number: Any) -> int:
    raise TypeError("'numpy.bool' object cannot be interpreted as an integer")


@functools.cache
def _class_for(kind: type) -> Any:
    base: Any = _BASES[numbers.NUMPY_KINDS[kind]]
    own = {"plain": kind, "__hash__": base.__hash__, "__module__": __name__}
    own |= {"__index__": _no_index} if kind is np.bool_ else {}
    return type.__call__(Disguised, f"Data_{kind.__name__}", (_Scalar, base), own)


@entry
def on_nodes(name: str, operands: tuple[Any, ...]) -> Any:
    """Sums and comparisons of signed integers, as sizes are added and compared. So `x[i : i + 3]` has a known length.

    None for all else, which takes the way of the ufuncs.
    """
    kinds = {undisguised(type(operand)) for operand in operands} - {int}
    is_signed = all(kind in numbers.NUMPY_KINDS and np.dtype(kind).kind == "i" for kind in kinds)
    if name not in ("add", "sub", "mul", *COMPARISONS) or not is_signed:
        return None
    with oracle.building():
        if not all(map(numbers.node_of, operands)):
            return None
        dtype = np.result_type(*(1 if is_weak(x) else np.dtype(undisguised(type(x))).type(1) for x in operands))
    for operand in operands if name not in COMPARISONS else ():
        if is_weak(operand) and dtype != np.int64:
            require_within(operand, dtype)
    result = numbers.apply(name, *map(numbers.as_python, operands))
    if name in COMPARISONS or not numbers.is_symbolic(result):
        return numbers.of_kind(result, np.bool_) if name in COMPARISONS else np.int64(result).astype(dtype)
    with oracle.building():
        value, (low, high) = numbers.value_of(result), range_of(dtype)
        if not low <= value.bounds[0] <= value.bounds[1] <= high:
            value = ops.cast(ops.cast(value, held_as(dtype)), torch.int64)  # it wraps round
        return scalar(value, dtype.type)


def scalar(value: Node, kind: type) -> Any:
    """Always a stand-in, also for a constant."""
    return _class_for(kind)(SymbolicNode(value))
