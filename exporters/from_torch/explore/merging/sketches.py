"""Outlines of states, from which to guess what keeps two of them from being equal."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph._heap import parts
from stillgraph._heap.differences import listed
from stillgraph.exporters.from_torch.explore.merging import forms, tables
from stillgraph.exporters.from_torch.explore.merging.copies import Copied
from stillgraph.exporters.from_torch.explore.merging.forms import Form
from stillgraph.exporters.from_torch.explore.merging.lists import DataList
from stillgraph.exporters.from_torch.explore.survey import Pattern, Reference, Survey, members
from stillgraph.exporters.from_torch.values import numbers, views
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array
from stillgraph.rewrites.ir.primitives.shapes import known_shape

Plan = dict[Pattern, Form | None]  # what to replace; a list with the form of its items

_DEEPEST = 8


@dataclass(frozen=True)
class Sketch:
    """The outline of one object, or of a whole state."""

    kind: Hashable  # what no stand-in can hide
    pattern: Pattern | None = None
    detail: Hashable = None  # what one can
    inside: tuple[Sketch, ...] = ()
    item_forms: tuple[Form | None, ...] | None = None  # of a list
    entries: tuple[tuple[Pattern | None, Sketch], ...] = ()  # of a state: what it has set in older objects
    variables: tuple[Pattern | None, ...] = ()  # of a state: those that hold what is `inside`


def sketch_of(survey: Survey) -> Sketch:
    roots = tuple(_sketch(survey, root, _DEEPEST) for root in survey.roots)
    entries = tuple((x.pattern, _sketch(survey, x, _DEEPEST)) for x in survey.entries)
    return Sketch("state", inside=roots, entries=entries, variables=tuple(root.pattern for root in survey.roots))


def _sketch(survey: Survey, reference: Reference, depth: int) -> Sketch:
    value = numbers.settled(reference.value)
    kind = type(value)
    if number := forms.number_kind(value):
        if not numbers.is_symbolic(value):
            return _replaceable(number, reference, repr(value))
        holders = len(survey.holders(value)) if reference.put and reference.pattern else None
        return _replaceable(number, reference, holders)
    if parts.is_value(value):
        return Sketch(repr(value))
    if kind is not tuple and survey.is_fixed(value):
        return Sketch(id(value))
    if issubclass(kind, torch.Tensor):
        return _replaceable((value.dtype, value.dim()), reference, _detail_of_tensor(survey, value))
    if forms.is_array(value):
        detail = (
            _detail_of_tensor(survey, value.tensor) if is_data_array(value) else (value.shape, hash(value.tobytes()))
        )
        return _replaceable(("array", value.dtype, value.ndim), reference, (detail, len(survey.holders(value))))
    if kind is tables.DataSet or kind is tables.DataDict:
        return _replaceable(id(kind.plain), reference, None)
    if (keys := tables.contents(value)) is not None:
        values = tuple(map(_plain_or_none, value.values() if kind is dict else ()))
        return _replaceable(id(kind), reference, (keys, values))
    if not depth:
        return Sketch(id(kind))
    named = members(value, reference.pattern)
    held = [Reference(part, None, None) for part in parts.parts_of(value) or ()] if named is None else named
    inside = tuple(_sketch(survey, member, depth - 1) for member in held)
    if (kind is list or kind is DataList) and reference.put and reference.pattern:
        item_forms = [forms.form_of(member.value) for member in held]
        if kind is DataList and value.head.length.bounds[1]:
            item_forms.append(value.head.form)
        return Sketch("list", reference.pattern, id(kind), inside, tuple(item_forms))
    names = tuple(map(numbers.settled, value)) if issubclass(kind, dict) and named is not None else None
    return Sketch((id(kind), names), inside=inside)


def _plain_or_none(number: Any) -> Hashable:
    return None if numbers.is_symbolic(number) else number


def _replaceable(kind: Hashable, reference: Reference, detail: Hashable) -> Sketch:
    if reference.put and reference.pattern:
        return Sketch(kind, reference.pattern, detail)
    return Sketch((kind, detail) if isinstance(kind, type) else kind)


def _detail_of_tensor(survey: Survey, tensor: torch.Tensor) -> Hashable:
    sharing = len(survey.holders(tensor)), survey.shares_memory(tensor)
    if type(tensor) is Copied:
        return "copied", sharing
    if not survey.real.is_traced(tensor):
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tuple(tensor.shape), sharing, None if is_whole else tensor.storage_offset(), False
    view = survey.real.lift(tensor).stands_for
    sizes = known_shape(view.chain)
    return sizes, sharing, None if views.is_whole(view.chain, view.memory) else view.chain, view.memory.is_read_only


def differences(a: Sketch, b: Sketch) -> Plan | None:
    """What to replace so that both may be equal. None where that cannot be enough."""
    if a.kind != b.kind:
        return None
    is_list = a.item_forms is not None and b.item_forms is not None
    if a.pattern and is_list and (a.detail != b.detail or len(a.inside) != len(b.inside)):
        form = forms.common_form((*(a.item_forms or ()), *(b.item_forms or ())))
        return {a.pattern: form} if form else None
    if len(a.inside) != len(b.inside):
        return None
    plan: Plan = {a.pattern: None} if a.pattern and a.detail != b.detail else {}
    for first, second in zip(a.inside, b.inside, strict=True):
        if (found := differences(first, second)) is None:
            return None
        plan |= found
    return plan | _differences_of_entries(dict(a.entries), dict(b.entries))


def _differences_of_entries(a: dict[Pattern | None, Sketch], b: dict[Pattern | None, Sketch]) -> Plan:
    """A number that only one has set was most likely a number before."""
    plan: Plan = {}
    for pattern, sketch in (a | b).items():
        if pattern in a and pattern in b:
            plan |= differences(a[pattern], b[pattern]) or {}
        elif pattern and sketch.kind in (int, float, bool, *numbers.NUMPY_KINDS):
            plan[pattern] = None
    return plan


def difference_in_words(a: Sketch, b: Sketch) -> str:
    """Names the variables and attributes in which two states differ, first those that no stand-in can hide."""
    ours, theirs = ({**dict(zip(x.variables, x.inside, strict=True)), **dict(x.entries)} for x in (a, b))
    plans = {
        str(pattern[1]): differences(ours[pattern], theirs[pattern]) if pattern in theirs else None
        for pattern in ours
        if pattern and isinstance(pattern[1], str)
    }
    names = [name for name, plan in plans.items() if plan is None] or [name for name, plan in plans.items() if plan]
    return f"they differ in {listed(f'`{name}`' for name in names)}" if names else ""
