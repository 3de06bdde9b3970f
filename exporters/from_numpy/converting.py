"""Makes stand-ins of all that NumPy would make an array of, and changes their dtypes as it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._torch.private import untraced
from stillgraph.exporters.from_numpy import dtypes
from stillgraph.exporters.from_numpy.array import CPU, Array
from stillgraph.exporters.from_numpy.dtypes import OBJECT, DType
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import Column, is_data_list, undisguised
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import Layout
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import constant


def leaves(value: Any) -> Iterator[Any]:
    """All inside its lists, tuples, slices and arrays of objects."""
    if type(value) is slice:
        yield from (value.start, value.stop, value.step)
    elif issubclass(type(value), (list, tuple)) or (type(value) is np.ndarray and value.dtype == OBJECT):
        for item in value.flat if type(value) is np.ndarray else value:
            yield from leaves(item)
    else:
        yield value


def is_data(value: Any) -> bool:
    """Whether anything in it depends on the data."""
    tracer = scoped.get(Tracer)
    return any(is_data_list(leaf) or tracer.depends_on_data([leaf]) for leaf in leaves(value))


def is_weak(value: Any) -> bool:
    """Whether it is a number of Python's, which takes on the dtype of the array beside it."""
    return any(undisguised(type(value)) is kind for kind in (bool, int, float))


def copy_of(real: np.ndarray[Any, Any]) -> Array:
    if type(real) is not np.ndarray and isinstance(real, np.ma.MaskedArray | np.matrix):
        raise Unsupported(f"A {type(real).__name__} meets an array that depends on the data.", "Use a plain array.")
    dtype = real.dtype.newbyteorder("=")
    if dtype == OBJECT and not all(type(entry) is float for entry in real.flat):
        raise Unsupported("An array of Python's objects meets one that depends on the data.")
    if dtype == np.uint64 and real.size and real.max() >= 2**63:
        raise Unsupported("A uint64 from 2**63 on meets an array that depends on the data.")
    with oracle.building(), untraced():
        held = np.array(real, dtypes.of_torch(dtypes.held_as(dtype)), order="C")
        layout: Layout = None if real.flags.c_contiguous else "unknown"
        return Array(Traced.holding(constant(torch.from_numpy(held)), CPU, layout), dtype)


def over(tensor: torch.Tensor, dtype: DType | None = None, is_shared: bool = True) -> Array:
    """`tensor.numpy()`."""
    if (own := dtypes.of_torch(tensor.dtype)) not in dtypes.UNSIGNED:
        return Array(tensor, dtype)
    with oracle.building():
        copy = Traced.holding(ops.cast(scoped.get(Tracer).real.node(tensor), dtypes.held_as(own)), CPU)
        copy.stands_for.memory.is_read_only = is_shared  # a write would not reach the tensor
        if own == np.uint64:
            is_beyond = ops.any_of(ops.lt(copy.stands_for.node, 0))
            oracle.require(ops.invert(is_beyond), "a uint64 is 2**63 or more", "range")
    return Array(copy, own)


def as_array(value: Any, dtype: Any = None) -> Array:
    """`np.asarray`."""
    wanted = None if dtype is None else np.dtype(dtype)
    if type(value) is Array:
        found = value
    elif not is_data(value):
        found = copy_of(np.asarray(value, wanted))
    elif isinstance(value, torch.Tensor):
        found = over(value.detach()) if not value.requires_grad and value.device == CPU else as_array(value.numpy())
    elif numbers.is_symbolic(value):
        found = _of_number(value, wanted)
    else:
        found = _of_items(value, wanted)
    return found if wanted is None else cast(found, wanted)


def _of_number(number: Any, wanted: DType | None) -> Array:
    own = np.dtype(undisguised(type(number)))
    if is_weak(number) and own.kind != "b" and wanted is not None and wanted.kind in "iu":
        require_within(number := numbers.apply("trunc", number), wanted)  # NumPy raises for one that does not fit
        return as_array(number)
    with oracle.building():
        return Array(Traced.holding(ops.cast(numbers.value_of(number), dtypes.held_as(own)), CPU), own)


def require_within(whole: Any, dtype: DType) -> None:
    low, high = dtypes.range_of(dtype)
    if type(whole) is not int or not low <= whole <= high:
        require_all((whole >= low) & (whole <= high), f"an integer is out of bounds for {dtype}")


def _of_items(items: Any, wanted: DType | None) -> Array:
    columns = items.as_columns() if is_data_list(items) else None
    if (found := _of_columns(columns, wanted)) is not None:
        is_as_when_empty = found.ndim == 1 and (wanted is not None or found.dtype == np.float64)
        return found if is_as_when_empty or items else copy_of(np.array([], wanted))
    if not (arrays := [as_array(item, wanted) for item in items]):
        return copy_of(np.array([], wanted))
    if len({array.ndim for array in arrays}) > 1:
        raise ValueError("setting an array element with a sequence")
    common = promoted(arrays)
    return common[0].like(torch.stack([array.tensor for array in common]))


def _of_columns(item: Any, wanted: DType | None) -> Array | None:
    if isinstance(item, Column):
        if wanted is not None and wanted.kind in "iu" and item.entries.dim() == 1 and item.dtype.itemsize == 8:
            require_within(item.entries.trunc(), wanted)
        return None if item.is_ragged else Array(item.entries.to(dtypes.held_as(item.dtype)), item.dtype)
    members = [_of_columns(member, wanted) for member in item] if type(item) in (list, tuple) else []
    if not members or any(member is None for member in members):
        return None
    common = promoted([member if wanted is None else cast(member, wanted) for member in members if member is not None])
    return common[0].like(torch.stack([array.tensor for array in common], 1))


def promoted(arrays: Sequence[Array]) -> list[Array]:
    dtype = np.result_type(*(array.dtype for array in arrays))
    return [cast(array, dtype) for array in arrays]


def wrapped(tensor: torch.Tensor, dtype: DType) -> Array:
    """The array for a result that was computed in the dtype that holds `dtype`."""
    tensor = tensor.to(dtypes.held_as(dtype))
    if dtype == np.uint64:
        require_all(tensor >= 0, "a uint64 is 2**63 or more", "range")
    elif dtype in dtypes.UNSIGNED:
        tensor = tensor % (1 << 8 * dtype.itemsize)
    return Array(tensor, dtype)


def cast(array: Array, dtype: DType) -> Array:
    """As C does it. It is `array` itself if that has the dtype."""
    tensor, source = array.tensor, array.dtype
    if source == dtype:
        return array
    if dtype == OBJECT and source.kind != "f":
        raise Unsupported("Of the arrays of Python's objects, only those of floats can depend on the data.")
    if tensor.is_floating_point() and dtype.kind in "iu":  # a narrow integer wraps round as a wide one is cut to it
        return wrapped(tensor.to(torch.int64 if dtype.itemsize > 2 and dtype != np.int32 else torch.int32), dtype)
    return Array(tensor.to(dtypes.held_as(dtype)), dtype) if np.can_cast(source, dtype) else wrapped(tensor, dtype)


def as_operand(value: Any) -> Any:
    """An array, unless it is a number of Python's."""
    return value if is_weak(value) else as_array(value)


def blank(operand: Any) -> Any:
    """A real one of its kind. NumPy's result for those tells the dtype, and raises what the dtypes make it raise."""
    if type(operand) is Array:
        return np.ones((1,) * operand.ndim, np.float64).astype(operand.dtype)
    return undisguised(type(operand))(1) if numbers.is_symbolic(operand) else operand


def in_dtype(operand: Any, dtype: DType) -> torch.Tensor:
    """The operand of a ufunc, whose loop is for `dtype`."""
    is_scalar = type(operand) is Array and operand.dtype.kind in "iu" and not operand.ndim
    if is_scalar and dtype.kind in "iu" and not np.can_cast(operand.dtype, dtype):  # NumPy 1 goes by a scalar's value
        require_within(operand.tensor, dtype)
    return as_array(operand, np.float64 if dtype == OBJECT else dtype).tensor


def in_common(*values: Any) -> tuple[list[torch.Tensor], DType]:
    operands = list(map(as_operand, values))
    dtype = np.result_type(*map(blank, operands))
    return [in_dtype(operand, dtype) for operand in operands], dtype


def whole(value: Any) -> Any:
    """An int, which may depend on the data, as `operator.index` takes it."""
    number: Any = value.item() if isinstance(value, (Array, torch.Tensor)) else numbers.as_python(value)
    return number if type(number) is numbers.DataInt else number.__index__()


def extents(shape: Any) -> list[Any]:
    is_one = numbers.is_symbolic(shape) or not np.iterable(shape)
    return [whole(shape)] if is_one else [whole(extent) for extent in shape]


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= (place := int(whole(axis))) < rank:
        raise np.exceptions.AxisError(place, rank)
    return place % rank


def axes_of(axis: Any, rank: int) -> list[int]:
    """None means all."""
    return list(range(rank)) if axis is None else [axis_of(one, rank) for one in extents(axis)]
