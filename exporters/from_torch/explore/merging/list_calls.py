"""torch's functions on a list whose length depends on the data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph.exporters.from_torch.explore.merging import forms
from stillgraph.exporters.from_torch.explore.merging.forms import Form, NumberForm, TensorForm
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.stand_ins import Column, is_data_list
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import sizes

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.explore.merging.lists import DataList


def call(items: DataList, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On the list's column where that can be done, and else on a plain list."""
    name, column = getattr(function, "__name__", ""), _column(items) if args and args[0] is items else None
    if column is not None:
        form, rest = items.head.form, (*args[1:], *kwargs.values())
        has_only_an_axis = set(kwargs) <= {"dim", "axis"} and len(rest) <= 1 and all(type(x) is int for x in rest)
        if name in _JOINING and isinstance(form, TensorForm) and form.array_dtype is None and has_only_an_axis:
            joined = _joined(name, items, column, form, rest[0] if rest else 0)
            if joined is not None:
                return joined
        if (
            name in ("tensor", "as_tensor")
            and _is_scalar(form)
            and len(args) == 1
            and set(kwargs) <= {"dtype", "device"}
        ):
            return _as_tensor(items, column, **kwargs)
    plain = [list(value) if is_data_list(value) else value for value in args]
    return function(*plain, **{key: list(x) if is_data_list(x) else x for key, x in kwargs.items()})


_JOINING = ("stack", "cat", "concat", "concatenate")


def as_subscript(items: DataList) -> Any:
    """A list of ints becomes a tensor."""
    form = items.head.form
    is_whole = isinstance(form, NumberForm) and numbers.NUMPY_KINDS.get(form.kind, form.kind) is int
    column = _column(items) if is_whole else None
    return list(items) if column is None else column


def as_columns(items: DataList) -> Any:
    form, leaves = items.head.form, list(forms.leaves(items.head.form))
    with oracle.building():
        if not leaves or not all(forms.fits(item, form) for item in items.tail):
            return None
        nodes, found = iter(items.head.with_items(items.tail).nodes), []
        for leaf in leaves:
            entries = Traced.holding(next(nodes), torch.device("cpu"))
            if isinstance(leaf, NumberForm):
                found.append(Column(entries, np.dtype(leaf.kind)))
            elif leaf.array_dtype is None:
                return None
            else:
                found.append(Column(entries, leaf.array_dtype, leaf.is_ragged and bool(next(nodes))))
        return forms.built(form, iter(found))


def _is_scalar(form: Form) -> bool:
    return isinstance(form, NumberForm) or (isinstance(form, TensorForm) and not form.sizes)


def _column(items: DataList) -> torch.Tensor | None:
    form = items.head.form
    with oracle.building():
        if not isinstance(form, (NumberForm, TensorForm)) or not all(forms.fits(item, form) for item in items.tail):
            return None
        node = items.head.with_items(items.tail).nodes[0]
        device = form.device if isinstance(form, TensorForm) else torch.device("cpu")
        return Traced.holding(node, device)


def _joined(name: str, items: DataList, column: torch.Tensor, form: TensorForm, axis: int) -> torch.Tensor | None:
    rank = len(form.sizes) + 1 if name == "stack" else len(form.sizes)
    if not -rank <= axis < rank or (form.is_ragged and (name == "stack" or axis % rank)):
        return None
    axis %= rank
    if not form.is_ragged:
        column = column.movedim(0, axis) if name == "stack" else column.movedim(0, axis).flatten(axis, axis + 1)
    with oracle.building():
        oracle.require(sizes.less(0, sizes.add(items.head.length, len(items.tail))), f"{name} gets an empty list")
        # Eager keeps the channels last if all items have them so.
        return Traced.holding(scoped.get(RealTensors).node(column), form.device, "unknown" if rank > 3 else None)


def _as_tensor(items: DataList, column: torch.Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    form = items.head.form
    own = torch.get_default_dtype() if form == NumberForm(float) else column.dtype
    if isinstance(form, NumberForm) and form.kind in numbers.NUMPY_KINDS:
        own = torch.from_numpy(np.zeros(0, form.kind)).dtype
    if dtype is None and own != torch.get_default_dtype() and not items:
        return torch.tensor([], device=device)
    if dtype is not None and not dtype.is_floating_point and dtype not in (own, torch.int64, torch.bool):
        return torch.tensor(list(items), dtype=dtype, device=device)  # eager raises where a number does not fit
    return column.to(torch.get_default_device() if device is None else device, dtype or own)
