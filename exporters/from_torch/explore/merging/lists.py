"""The stand-in for a list whose length depends on the data.

It is no `list`, so code in C that needs one raises, and the capture starts again without it. What has no form on
columns is done on a plain list, with one path for each length.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any

import numpy as np

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import owner
from stillgraph.exporters.from_torch.control import redirect
from stillgraph.exporters.from_torch.control.entries import entry
from stillgraph.exporters.from_torch.explore.merging import forms, list_calls
from stillgraph.exporters.from_torch.explore.merging.columns import Columns
from stillgraph.exporters.from_torch.explore.merging.copies import refuse_identity
from stillgraph.exporters.from_torch.explore.merging.forms import Form, NumberForm, TensorForm
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import Disguised, StandIn, StateBuilder
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import as_size


def _is_asked_by_us() -> bool:
    """Unlike other stand-ins it passes for its original with torch too, whose pytree would else miss the items."""
    return owner(sys._getframe(2).f_code.co_filename) == "ours"


class ContainerClass(Disguised):
    """The metaclass of the stand-ins for lists, sets and dicts."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is cls.plain and not _is_asked_by_us())

    __hash__ = Disguised.__hash__


container_class: Any = property(lambda self: type(self) if _is_asked_by_us() else type(self).plain)


class DataList(StandIn, metaclass=ContainerClass):
    """A list as columns and a plain tail. Any branch may move items to the `head`, so no method keeps either."""

    __slots__ = ("head", "tail")

    plain = list
    __class__ = container_class
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, form: Form, items: list[Any]) -> None:
        self.head, self.tail = Columns(form), items

    def describe_in(self, state: StateBuilder) -> Sequence[Any]:
        state.add_key("list", self.head.form)
        state.add_value(self.head.length, functools.partial(setattr, self.head, "length"))
        for index, node in enumerate(self.head.nodes):
            state.add_value(node, functools.partial(self.head.nodes.__setitem__, index), has_any_size=True)
        return (len(self.tail), *self.tail)

    def held_items(self) -> list[Any]:
        return self.tail

    def saved(self) -> Callable[[], None]:
        head, length, nodes, tail = self.head, self.head.length, list(self.head.nodes), list(self.tail)

        def undo() -> None:
            self.head, self.tail, head.length, head.nodes = head, tail, length, nodes

        return undo

    def length_from_data(self) -> Any:
        return length_of(self)

    def require_returnable(self) -> None:
        form = self.head.form
        has_tensors = any(isinstance(leaf, TensorForm) for leaf in forms.leaves(form))
        if has_tensors or not all(forms.fits(item, form) for item in self.tail):
            raise Unsupported("The model returns a list of tensors whose length depends on the data.")

    as_subscript, as_columns, call_with = list_calls.as_subscript, list_calls.as_columns, list_calls.call

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        entry(scoped.get(NumPy).divert)()
        return np.array(list(self), dtype)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Only lets it past torch's check of arguments. The capture's mode has replaced it before this is asked."""
        return NotImplemented

    def __len__(self) -> int:
        redirect.request()
        return operator.index(length_of(self))

    @entry
    def __bool__(self) -> bool:
        return bool(length_of(self) > 0)

    def append(self, item: Any) -> None:
        self.tail.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items) if items is self else items:
            self.tail.append(item)

    def __iadd__(self, items: Any) -> DataList:
        self.extend(items)
        return self

    def copy(self) -> Any:
        """Items that the model can change must be the same objects in both lists."""
        if forms.is_mutable(self.head.form):
            return _on_plain_list("copy")(self)
        with oracle.building():
            other = DataList(self.head.form, list(self.tail))
        other.head.length, other.head.nodes = self.head.length, list(self.head.nodes)
        return other

    def __add__(self, items: Any) -> Any:
        if type(items) is not list or forms.is_mutable(self.head.form):
            return _on_plain_list("__add__")(self, items)
        longer = self.copy()
        longer.extend(items)
        return longer

    def __contains__(self, value: Any) -> bool:
        form = self.head.form
        is_whole = isinstance(form, NumberForm) and numbers.NUMPY_KINDS.get(form.kind, form.kind) is int
        if not (is_whole and _is_whole(value) and all(forms.fits(item, form) for item in self.tail)):
            return bool(_on_plain_list("__contains__")(self, value))
        return bool(_holds(self, value))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice and index.start is index.stop is index.step is None:
            return self.copy()
        if (
            type(index) is slice
            and _is_plain_slice(index)
            and not forms.is_mutable(self.head.form)
            and _is_cuttable(self)
        ):
            with oracle.building():
                other = DataList(self.head.form, [])
                other.head = self.head.sliced(*(_size_of(bound) for bound in (index.start, index.stop)))
            return other
        if type(index) is int and index == -1 and forms.is_mutable(self.head.form) and self:
            self.append(self.pop())  # the model may change it, so it must be the list's own
        if type(index) is int and -len(self.tail) <= index < 0:
            return self.tail[index]
        index = numbers.as_python(index)
        if forms.number_kind(index) is not int or self.tail or forms.is_mutable(self.head.form):
            return _on_plain_list("__getitem__")(self, index)
        place = index + length_of(self) if index < 0 else index
        if place < 0 or place >= length_of(self):
            raise IndexError("list index out of range")
        with oracle.building():
            return self.head.item(_size_of(place))

    def __setitem__(self, index: Any, item: Any) -> None:
        if type(index) is int and index == -1 and self:
            self.pop()
            self.append(item)
        else:
            _on_plain_list("__setitem__")(self, index, item)

    def pop(self, index: Any = -1, /) -> Any:
        if type(index) is int and index == -1 and self.tail:
            return self.tail.pop()
        if type(index) is not int or index not in (0, -1) or not _is_cuttable(self):
            return _on_plain_list("pop")(self, index)
        if not self:
            raise IndexError("pop from empty list")
        with oracle.building():
            item = self.head.item(sizes.maximum(sizes.sub(self.head.length, 1), 0) if index else 0)
            self.head = self.head.sliced(None, -1) if index else self.head.sliced(1, None)
        return item

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while index < length_of(self):
            yield self[index]
            index += 1

    def __reversed__(self) -> Iterator[Any]:
        return _backward(self, length_of(self))

    def __radd__(self, other: Any) -> Any:
        return other + list(self) if type(other) is list else NotImplemented

    def __reduce_ex__(self, protocol: Any) -> Any:
        refuse_identity()


def _size_of(number: Any) -> Any:
    return as_size(numbers.value_of(number)) if numbers.is_symbolic(number) else numbers.as_python(number)


def _is_whole(number: Any) -> bool:
    kind = forms.number_kind(number)
    return kind is not None and numbers.NUMPY_KINDS.get(kind, kind) is int


def _is_plain_slice(key: slice) -> bool:
    return key.step is None and all(x is None or _is_whole(x) for x in (key.start, key.stop))


def _is_cuttable(items: DataList) -> bool:
    """Whether all is in columns of one row for each item. Items that are mere values are moved there first."""
    form = items.head.form
    with oracle.building():
        if items.tail and forms.is_mere_value(form) and all(forms.fits(item, form) for item in items.tail):
            items.head, items.tail = items.head.with_items(items.tail), []
    return not items.tail and not forms.is_ragged(form)


def _backward(items: DataList, index: Any) -> Iterator[Any]:
    while 0 < index <= length_of(items):
        index = index - 1
        yield items[index]


def _holds(items: DataList, number: Any) -> Any:
    with oracle.building():
        (column,) = items.head.with_items(items.tail).nodes
        return numbers.number_of(ops.any_of(ops.eq(column, _size_of(number))))


def length_of(items: DataList) -> Any:
    with oracle.building():
        return numbers.number_of(sizes.add(items.head.length, len(items.tail)))


def _spell_out(items: DataList, length: int) -> list[Any]:
    """Moves all to the tail. Only now are the items objects, which the model may change."""
    with oracle.building():
        items.tail[:0] = [items.head.item(index) for index in range(length - len(items.tail))]
        items.head = Columns(items.head.form)
    return items.tail


def _on_plain_list(name: str) -> Callable[..., Any]:
    def method(self: DataList, *args: Any, **kwargs: Any) -> Any:
        given = [_as_argument(name, value) for value in args]
        length = operator.index(length_of(self))
        result = getattr(list, name)(_spell_out(self, length), *given, **kwargs)
        return self if result is self.tail else result

    return method


def _as_argument(method: str, value: Any) -> Any:
    """No branch may come between spelling a list out and using it."""
    return list(value) if type(value) is DataList and method in _OF_TWO_LISTS else value


_OF_TWO_LISTS = "__add__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__".split()
_OTHERS = "__delitem__ __mul__ __rmul__ __imul__ __repr__ clear count index insert remove reverse sort".split()
for _name in {*_OF_TWO_LISTS, *_OTHERS} - vars(DataList).keys():
    setattr(DataList, _name, _on_plain_list(_name))
MutableSequence.register(DataList)
