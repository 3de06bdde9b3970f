"""The stand-in for a set of ints whose members depend on the data, such as the boxes that a loop has suppressed.

The order of a real set follows from its history, which is lost. So all that could show an order is refused, and the
capture starts again without stand-ins.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, MutableSet
from typing import Any

from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.explore.merging import forms
from stillgraph.exporters.from_torch.explore.merging.copies import refuse_identity
from stillgraph.exporters.from_torch.explore.merging.lists import ContainerClass, DataList, container_class
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import StandIn

_refuse = entry(refuse_identity)


def can_stand_in_for(value: Any) -> bool:
    is_plain = type(value) is set and not weakref.getweakrefcount(value)
    return is_plain and all(type(n) is int and forms.number_kind(n) for n in map(numbers.settled, value))


class DataSet(StandIn, metaclass=ContainerClass):
    """A set of ints, as a list of its members."""

    __slots__ = ("members",)

    plain = set
    __class__ = container_class
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, members: Iterable[int]) -> None:
        self.members = DataList(forms.NumberForm(int), sorted(map(numbers.settled, members)))

    def length_from_data(self) -> Any:
        return self.members.length_from_data()

    def __len__(self) -> int:
        return self.members.__len__()

    def __bool__(self) -> bool:
        return bool(self.members)

    def __contains__(self, value: Any) -> bool:
        if forms.number_kind(value) is not int:
            _refuse()
        return value in self.members

    def add(self, value: Any) -> None:
        if value not in self:
            self.members.append(value)

    def update(self, *others: Iterable[Any]) -> None:
        for values in others:
            for value in values:
                self.add(value)


for _name in (vars(set).keys() - vars(DataSet).keys() | {"__reduce_ex__"}) - {"__new__", "__getattribute__"}:
    setattr(DataSet, _name, _refuse)
MutableSet.register(DataSet)
