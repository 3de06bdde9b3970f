"""The stand-ins for a set or a dict of ints that depend on the data, such as the boxes that a loop has suppressed.

The order of a real set follows from its history, which is lost. So all that could show an order is refused, and the
capture starts again without stand-ins.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, MutableMapping, MutableSet
from typing import Any

from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.explore.merging import forms
from stillgraph.exporters.from_torch.explore.merging.copies import refuse_identity
from stillgraph.exporters.from_torch.explore.merging.lists import ContainerClass, DataList, container_class
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.stand_ins import StandIn
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops

_refuse = entry(refuse_identity)


def contents(value: Any) -> frozenset[Any] | None:
    """Of a set or a dict that a stand-in can take the place of."""
    if not (type(value) is dict or (type(value) is set and not weakref.getweakrefcount(value))):
        return None
    if not all(type(n) is int and forms.number_kind(n) for n in map(numbers.settled, value)):
        return None
    if type(value) is dict and not all(forms.number_kind(n) is int for n in value.values()):
        return None
    return frozenset(map(numbers.settled, value))


def stand_in_for(value: Any) -> DataSet | DataDict:
    return DataDict(value) if type(value) is dict else DataSet(value)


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


class DataDict(StandIn, metaclass=ContainerClass):
    """A dict from ints to ints, as a list of all that was ever stored. The last entry for a key counts."""

    __slots__ = ("stored_keys", "stored_values")

    plain = dict
    __class__ = container_class
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, entries: dict[Any, Any]) -> None:
        self.stored_keys = DataList(forms.NumberForm(int), list(map(numbers.settled, entries)))
        self.stored_values = DataList(forms.NumberForm(int), list(entries.values()))

    def __contains__(self, key: Any) -> bool:
        if forms.number_kind(key) is not int:
            _refuse()
        return key in self.stored_keys

    def __setitem__(self, key: Any, value: Any) -> None:
        if forms.number_kind(key) is not int or forms.number_kind(value) is not int:
            _refuse()
        self.stored_keys.append(key)
        self.stored_values.append(value)

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        with oracle.building():
            (keys,), (values,) = (x.head.with_items(x.tail).nodes for x in (self.stored_keys, self.stored_values))
            wanted = numbers.node_of(key)
            assert wanted
            places = ops.concat([ops.where(ops.eq(keys, wanted), ops.positions(keys, 0), 0), ops.iota(1)], 0)
            return numbers.number_of(ops.pick(ops.concat([values, ops.iota(1)], 0), 0, ops.reduce(places, "max", [0])))

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


for _kind in (DataSet, DataDict):
    for _name in (vars(_kind.plain).keys() - vars(_kind).keys() | {"__reduce_ex__"}) - {"__new__", "__getattribute__"}:
        setattr(_kind, _name, _refuse)
MutableSet.register(DataSet)
MutableMapping.register(DataDict)
