"""Puts stand-ins in the place of the objects that a plan names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.explore.merging import forms, tables
from stillgraph.exporters.from_torch.explore.merging.copies import Copied, copied, refuse_identity
from stillgraph.exporters.from_torch.explore.merging.forms import Form, GroupForm
from stillgraph.exporters.from_torch.explore.merging.lists import ContainerClass, DataList
from stillgraph.exporters.from_torch.explore.merging.sketches import Plan
from stillgraph.exporters.from_torch.explore.survey import Reference, Survey
from stillgraph.exporters.from_torch.values import numbers, views
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import IdentityGuard, is_data_array


def follow_plan(plan: Plan, surveyed: Callable[[], Survey]) -> None:
    """An object stays as it is unless all that hold it can be given its stand-in."""
    survey = surveyed()
    while any(_merge_table(survey, held, plan) or _merge_list(survey, held, plan) for held in survey.references):
        survey = surveyed()
    done = set()
    for reference in survey.references:
        value = reference.value
        if reference.pattern not in plan or not reference.put:
            continue
        if kind := forms.number_kind(value):
            if kind is not float or not numbers.is_symbolic(value):  # it may be NaN, which `in` finds by its identity
                reference.put(numbers.stand_in_for(value))
        elif _is_copyable(value) and id(value) not in done:
            done.add(id(value))
            holders = survey.holders(value)
            is_done = _is_copy(value) and len(holders) == 1 and not survey.shares_memory(value)
            if not is_done and survey.can_copy(value) and survey.can_replace(value):
                _copy_for(survey, value, holders)


def _is_copyable(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) or forms.is_array(value)


def _is_copy(value: Any) -> bool:
    return type(value.tensor if is_data_array(value) else value) is Copied


def _copy_for(survey: Survey, value: Any, holders: list[Reference]) -> None:
    """A write to one copy would miss the others, and one through a view would miss them all."""
    is_shared, tensor = survey.shares_memory(value), forms.tensor_of(value)
    view = survey.real.lift(tensor).stands_for
    is_empty = 0 in view.chain.shape
    is_read_only = not is_empty and (is_shared or len(survey.holders(value)) > 1 or view.memory.is_read_only)
    layout = view.memory.layout if views.is_whole(view.chain, view.memory) else "unknown"
    for holder in holders:
        assert holder.put
        copy = copied(view.node, tensor.device, layout, is_read_only)
        holder.put(copy if tensor is value else scoped.get(NumPy).array_over(copy, value.dtype))
    view.memory.is_read_only |= is_shared and not is_empty


def _containers(item: Any, form: Form) -> Iterator[Any]:
    if isinstance(form, GroupForm):
        yield item
        for member, own in zip(forms.members_of(item), form.members, strict=True):
            yield from _containers(member, own)


def _merge_table(survey: Survey, reference: Reference, plan: Plan) -> bool:
    """Tells whether it changed anything."""
    value = reference.value
    if reference.pattern not in plan or tables.contents(value) is None or not survey.can_replace(value):
        return False
    _put_for_all(survey, value, tables.stand_in_for(value))
    return True


def _put_for_all(survey: Survey, value: Any, stand_in: Any) -> None:
    for holder in survey.holders(value):
        assert holder.put
        holder.put(stand_in)


def _merge_list(survey: Survey, reference: Reference, plan: Plan) -> bool:
    """Moves the items into columns. Tells whether it changed anything."""
    value = reference.value
    if type(value) is list and (form := plan.get(reference.pattern or ())):
        if not survey.can_replace(value) or not _release(survey, value, form):
            return False
        merged = DataList(form, list(value))
        _put_for_all(survey, value, merged)
    elif type(value) is DataList and value.tail:
        merged = value
        if not _release(survey, value.tail, value.head.form):
            return False
    else:
        return False
    merged.head, merged.tail = merged.head.with_items(merged.tail), []
    return True


def _release(survey: Survey, items: list[Any], form: Form) -> bool:
    """Whether the items can become mere values. If so, others that hold their tensors get copies."""
    if not all(forms.fits(item, form) for item in items):
        return False
    groups = (group for item in items for group in _containers(item, form))
    if any(survey.is_fixed(group) or len(survey.holders(group)) > 1 for group in groups if not _is_empty_tuple(group)):
        return False
    tensors = [x for item in items for x in forms.leaf_values(item, form) if _is_copyable(x)]
    in_tuples = Counter(
        id(x) for item in items for group in _containers(item, form) if type(group) is tuple for x in group
    )
    for tensor in tensors:
        if not survey.can_copy(tensor) or sum(not x.put for x in survey.holders(tensor)) > in_tuples[id(tensor)]:
            return False
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        _copy_for(survey, tensor, [holder for holder in survey.holders(tensor) if holder.put])
    return True


def _is_empty_tuple(group: Any) -> bool:
    """Python has only one, so it has many holders. An empty list or dict can still be filled by another holder."""
    return type(group) is tuple and not group


def _on_is(a: Any, b: Any) -> None:
    """Before stand-ins took their places, two such objects may have been one."""
    kinds = forms.number_kind(a), forms.number_kind(b)
    if kinds in ((int, int), (float, float)):
        may_have_been_one = bool(a == b) and (kinds[0] is float or not -5 <= a <= 256)
    elif kinds[0] is kinds[1] and kinds[0] in numbers.NUMPY_KINDS:
        may_have_been_one = kinds[0] is not np.bool_
    else:
        may_have_been_one = type(a) is type(b) and (_is_copy(a) or type(a) is tuple)
    if may_have_been_one:
        entry(refuse_identity)()


def _on_id(value: Any) -> None:
    kind = type(value)
    if _is_copy(value) or isinstance(kind, ContainerClass) or kind is tuple or forms.number_kind(value):
        entry(refuse_identity)()


GUARD = IdentityGuard(_on_is, _on_id)
