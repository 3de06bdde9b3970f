"""torch's functions on a list whose length depends on the data."""

from __future__ import annotations

from typing import Any

import torch

from stillgraph.exporters.from_torch import oracle, tracing
from stillgraph.exporters.from_torch.capture.merging import forms
from stillgraph.exporters.from_torch.capture.merging.forms import Form, NumberForm, TensorForm
from stillgraph.exporters.from_torch.capture.merging.lists import DataList
from stillgraph.exporters.from_torch.capture.tensor import Traced
from stillgraph.rewrites.ir import sizes


def is_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(type(value) is DataList for value in (*args, *kwargs.values()))


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On the list's column where that can be done, and else on a plain list."""
    name, first = getattr(function, "__name__", ""), args[0] if args else None
    column = _column(first) if type(first) is DataList else None
    if first is not None and column is not None:
        form, rest = first.head.form, (*args[1:], *kwargs.values())
        has_only_an_axis = set(kwargs) <= {"dim", "axis"} and len(rest) <= 1 and all(type(x) is int for x in rest)
        if name in _JOINING and isinstance(form, TensorForm) and has_only_an_axis:
            joined = _joined(name, first, column, form, rest[0] if rest else 0)
            if joined is not None:
                return joined
        if (
            name in ("tensor", "as_tensor")
            and _is_scalar(form)
            and len(args) == 1
            and set(kwargs) <= {"dtype", "device"}
        ):
            return _as_tensor(first, column, **kwargs)
    plain = [list(value) if type(value) is DataList else value for value in args]
    return function(*plain, **{key: list(x) if type(x) is DataList else x for key, x in kwargs.items()})


_JOINING = ("stack", "cat", "concat", "concatenate")


def as_key(key: Any) -> Any:
    """A subscript, with such a list of ints as a tensor."""
    if type(key) is tuple:
        return tuple(map(as_key, key))
    column = _column(key) if type(key) is DataList and key.head.form == NumberForm(int) else None
    return column if column is not None else list(key) if type(key) is DataList else key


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
        return Traced.holding(tracing.required().tracer.real.node(column), form.device, "unknown" if rank > 3 else None)


def _as_tensor(items: DataList, column: torch.Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    own = torch.get_default_dtype() if items.head.form == NumberForm(float) else column.dtype
    if dtype is None and own != torch.get_default_dtype() and not items:
        return torch.tensor([], device=device)
    if dtype is not None and not dtype.is_floating_point and dtype not in (own, torch.int64, torch.bool):
        return torch.tensor(list(items), dtype=dtype, device=device)  # eager raises where a number does not fit
    return column.to(torch.get_default_device() if device is None else device, dtype or own)
