"""`x[key]`, `x[key] = value` and `torch.tensor([...])`. torch's own versions ask for plain numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._heap.parts import is_stand_in
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array
from stillgraph.exporters.lowering.oracle import MAX_VALUES
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

aten: Any = torch.ops.aten


def _is_mask(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8)


def as_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(as_key, key))
    if type(key) is list and any(map(is_data_array, key)):
        return list(map(as_key, key))
    return key.as_subscript() if is_stand_in(key) else key


def _parts(key: Any) -> list[Any]:
    nested = (Sequence, slice, torch.Tensor, type(None), type(Ellipsis))
    if isinstance(key, list) and len(key) < 32 and any(isinstance(part, nested) for part in key):
        key = tuple(key)  # torch reads such a list as a tuple
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, (Sequence, np.ndarray, bool, np.bool_, torch.SymBool)):
            part = tensor_from(part, torch.int64 if isinstance(part, Sequence) and not part else None)
        elif isinstance(part, torch.Tensor) and part.dim() == 0 and not _is_mask(part):
            part = part.item()
        parts.append(part)
    return parts


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, torch.Tensor) or is_data_array(value) else numbers.as_python(value)
    return value if value is None or isinstance(value, torch.SymInt) else value.__index__()


def _basic(x: Any, key: Any) -> tuple[Any, list[Any]]:
    """The view that the numbers and slices of `key` make, and the tensors that remain to index it."""
    parts = _parts(key)
    spanned = sum(p.dim() if _is_mask(p) else p is not None and p is not Ellipsis for p in parts)
    if spanned > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    axis, spare, view = 0, x.dim() - spanned, aten.alias.default(x)
    indices: list[Any] = []
    for part in parts:
        if part is None or part is Ellipsis or isinstance(part, slice):
            width = spare if part is Ellipsis else 1
            if part is None:
                view = aten.unsqueeze.default(view, axis)
            elif part is not Ellipsis and not (part.start is part.stop is part.step is None):
                start, stop, step = map(_number, (part.start, part.stop, part.step))
                view = aten.slice.Tensor(view, axis, start, stop, 1 if step is None else step)
            indices, axis = indices + [None] * width, axis + width
        elif isinstance(part, torch.Tensor):
            if part.dim() == 0:
                view, part = aten.unsqueeze.default(view, axis), part[None]
            indices.append(part)
            axis += part.dim() if _is_mask(part) else 1
        else:
            view = aten.select.int(view, axis, _number(part))
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices


def get(x: torch.Tensor, key: Any) -> Any:
    view, indices = _basic(x, key)
    return aten.index.Tensor(view, indices) if indices else view


def _with_single_row(key: Any) -> Any:
    """An index of one entry before slices picks that row first, so that the write leaves all others alone."""
    first, *rest = key if type(key) is tuple and key else (key,)
    is_single = isinstance(first, torch.Tensor) and first.dtype == torch.int64 and first.dim() == 1
    if is_single and type(first.shape[0]) is int and len(first) == 1 and all(type(part) is slice for part in rest):
        return first[0], None, *rest
    return key


def put(x: torch.Tensor, key: Any, value: Any) -> None:
    view, indices = _basic(x, _with_single_row(key))
    if is_data_array(value):
        raise TypeError("can't assign a numpy.ndarray to a tensor")
    if not isinstance(value, torch.Tensor):
        value = tensor_from(value, x.dtype)
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        while value.dim() > view.dim():
            value = aten.squeeze.dim(value, 0) if value.shape[0] == 1 else value.view(())
        aten.copy_.default(view, value)


def tensor_from(data: Any, dtype: torch.dtype | None = None) -> Any:
    """`torch.tensor(data)` for nested lists that may hold traced tensors and numbers."""
    if isinstance(data, torch.Tensor):
        return data.to(dtype or data.dtype, copy=True)
    if is_data_array(data):
        return tensor_from(data.for_torch(), dtype)
    if kind := numbers.numpy_kind(data):
        return tensor_from(numbers.as_python(data), dtype or torch.from_numpy(np.zeros(0, kind)).dtype)
    if isinstance(data, numbers.SYMBOLIC):
        kinds = {
            torch.SymInt: torch.int64,
            torch.SymBool: torch.bool,
            torch.SymFloat: torch.get_default_dtype(),
        }
        own = next(found for kind, found in kinds.items() if isinstance(data, kind))
        return aten.scalar_tensor.default(data, dtype=dtype or own)
    if not isinstance(data, Sequence) or all(type(item) in (int, float, bool) for item in data):
        return torch.tensor(data, dtype=dtype)
    items = [tensor_from(item, dtype) for item in data]
    return torch.stack([t.reshape(()) if isinstance(d, torch.Tensor) else t for t, d in zip(items, data, strict=True)])


def listed_positions(rows: Node) -> tuple[Node | None, range]:
    """The mask, if `rows` lists the positions at which a short vector of fixed length is true."""
    listed = rows.inputs[0] if rows.op is prims.RESHAPE and rows.shape[0] == rows.inputs[0].shape[0] else rows
    if listed.op is prims.NONZERO and listed.shape[0] == ops.count(mask := listed.inputs[0]):
        length = mask.shape[0]
        if isinstance(length, int) and length <= 2 * MAX_VALUES:
            return mask, range(length)
    return None, range(0)
