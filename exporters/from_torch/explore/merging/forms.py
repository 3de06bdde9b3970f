"""What the items of a list have in common, so that they can be held as columns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.arithmetic import fits_int64
from stillgraph.rewrites.ir.primitives.shapes import known_shape


@dataclass(frozen=True)
class NumberForm:
    kind: type


@dataclass(frozen=True)
class TensorForm:
    """A first size of None differs from item to item."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int | None, ...]
    array_dtype: np.dtype[Any] | None = None  # where the items are NumPy's

    @property
    def is_ragged(self) -> bool:
        return self.sizes[:1] == (None,)


@dataclass(frozen=True)
class ValueForm:
    """The same string, or None, in every item."""

    value: str | None


@dataclass(frozen=True)
class GroupForm:
    kind: type  # tuple, list or dict
    keys: tuple[Any, ...]
    members: tuple[Form, ...]


Form: TypeAlias = NumberForm | TensorForm | ValueForm | GroupForm

_DEEPEST = 4


def number_kind(value: Any) -> type | None:
    """None for what no scalar node can stand for. NaN is found in a list by its identity."""
    if type(value) is numbers.DataInt or type(value) is numbers.DataFloat or type(value) is numbers.DataBool:
        return value.plain
    if kind := numbers.numpy_kind(value):
        return kind if numbers.is_symbolic(value) or kind is not np.uint64 or value < 2**63 else None
    kind = type(value)
    is_number = kind is bool or (kind is float and value == value) or (kind is int and fits_int64(value, value))
    return kind if is_number else None


def is_array(value: Any) -> bool:
    """A stand-in for one, or a real one that can be given a stand-in."""
    return is_data_array(value) or (type(value) is np.ndarray and value.dtype.type in numbers.NUMPY_KINDS)


def tensor_of(value: Any) -> Any:
    """The tensor that holds the entries of an array. Anything else is left as it is."""
    return scoped.get(NumPy).array_for(value).tensor if is_array(value) else value


def members_of(value: Any) -> list[Any]:
    return list(value.values() if type(value) is dict else value)


def form_of(value: Any, depth: int = _DEEPEST) -> Form | None:
    kind = type(value)
    if number := number_kind(value):
        return NumberForm(number)
    if value is None or kind is str:
        return ValueForm(value)
    if is_array(value):
        with oracle.building():
            form = form_of(tensor_of(value))
        return dataclasses.replace(form, array_dtype=value.dtype) if isinstance(form, TensorForm) else None
    if issubclass(kind, torch.Tensor):
        sizes = known_shape(value.stands_for.chain) if issubclass(kind, Traced) else tuple(value.shape)
        return None if None in sizes[1:] else TensorForm(value.dtype, value.device, sizes)
    if depth and (kind is tuple or kind is list or (kind is dict and all(type(key) is str for key in value))):
        members = [form_of(member, depth - 1) for member in members_of(value)]
        if None not in members:
            return GroupForm(kind, tuple(value) if kind is dict else (), tuple(filter(None, members)))
    return None


def _joint(a: Form | None, b: Form | None) -> Form | None:
    if a == b or a is None or b is None:
        return a if a == b else None
    if isinstance(a, TensorForm) and isinstance(b, TensorForm) and a.sizes and b.sizes:
        a, b = (dataclasses.replace(x, sizes=(None, *x.sizes[1:])) for x in (a, b))
        return a if a == b else None
    if (
        isinstance(a, GroupForm)
        and isinstance(b, GroupForm)
        and (a.kind, a.keys, len(a.members)) == (b.kind, b.keys, len(b.members))
    ):
        members = list(map(_joint, a.members, b.members))
        return None if None in members else GroupForm(a.kind, a.keys, tuple(filter(None, members)))
    return None


def common_form(found: Iterable[Form | None]) -> Form | None:
    listed = list(found)
    return functools.reduce(_joint, listed) if listed else None


def fits(value: Any, form: Form) -> bool:
    return _joint(form_of(value), form) == form


def leaves(form: Form) -> Iterator[NumberForm | TensorForm]:
    if isinstance(form, GroupForm):
        for member in form.members:
            yield from leaves(member)
    elif not isinstance(form, ValueForm):
        yield form


def leaf_values(value: Any, form: Form) -> Iterator[Any]:
    """In the order of `leaves`."""
    if isinstance(form, GroupForm):
        for member, own in zip(members_of(value), form.members, strict=True):
            yield from leaf_values(member, own)
    elif not isinstance(form, ValueForm):
        yield value


def built(form: Form, values: Iterator[Any]) -> Any:
    if isinstance(form, GroupForm):
        members = [built(member, values) for member in form.members]
        return dict(zip(form.keys, members, strict=True)) if form.kind is dict else form.kind(members)
    return form.value if isinstance(form, ValueForm) else next(values)


def is_ragged(form: Form) -> bool:
    return any(isinstance(leaf, TensorForm) and leaf.is_ragged for leaf in leaves(form))


def is_mere_value(form: Form) -> bool:
    """Whether nothing can be changed through such an item."""
    return not is_mutable(form) and all(isinstance(leaf, NumberForm) for leaf in leaves(form))


def is_mutable(form: Form) -> bool:
    return isinstance(form, GroupForm) and (form.kind is not tuple or any(map(is_mutable, form.members)))
