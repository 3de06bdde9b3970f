"""The stand-in for state that no tensor can hold. It proves that no call reads that state, under whatever name."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from stillgraph._heap.heap import Heap
from stillgraph._python.origins import owner
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.values.stand_ins import Disguised, StandIn, is_asked_by_model

_ADDING = {"add", "append", "appendleft", "clear", "extend", "extendleft", "insert", "update", "write"}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_READING = """abs array bool call complex contains copy deepcopy delitem enter eq exit float format ge getitem gt hash
    index int invert iter le len lt ne neg next pos reduce_ex repr reversed round str""".split()
_WITHOUT_VIEWS = (list, deque, dict, tuple, str, int, float)  # a write to a tensor may show in another
_SERIALS = itertools.count()


class Unread(StandIn):
    """An object that takes what is added to it, as a log does. Any other use ends the run."""

    __slots__ = ()
    on_read: ClassVar[Callable[[], NoReturn]]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """torch cannot be told the apparent class, so `torch.is_tensor` would give a wrong answer."""
        asker = owner(sys._getframe(1).f_code.co_filename)
        if asker == "torch":
            read(self)
        return type(self) if asker == "ours" else self.plain

    def require_returnable(self) -> None:
        read(self)

    def __getattr__(self, name: str) -> Any:
        if name in _ADDING and hasattr(self.plain, name):
            return _take
        if not is_asked_by_model() and name.startswith("_"):  # torch looks for its protocols
            raise AttributeError(name)
        read(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        _take_in_place(self, value)

    def __iadd__(self, other: Any) -> Unread:
        _take_in_place(self, other)
        return self


def _take_in_place(unread: Unread, added: Any) -> None:
    if not issubclass(unread.plain, _WITHOUT_VIEWS):
        read(unread)
    _take(added)


def _take(*added: Any, **_: Any) -> None:
    """An iterator has its effects all the same."""
    for item in added:
        if not is_unread(item) and issubclass(type(item), Iterator):
            list(item)


def read(unread: Any, *_: Any, **__: Any) -> NoReturn:
    with entries.keeping_refusal():
        type(unread).on_read()
    raise AssertionError("on_read has returned")


for _name in (*_READING, *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(Unread, f"__{_name}__", read)


def unread(kind: type, heap: Heap, on_read: Callable[[], NoReturn]) -> Unread:
    """Each has a class of its own, whose name tells in C's errors which of them was used."""
    namespace = {"__slots__": (), "plain": kind, "on_read": staticmethod(on_read)}
    made: Unread = object.__new__(type.__call__(Disguised, f"Unread{next(_SERIALS)}_", (Unread,), namespace))
    heap.include(made)
    return made


def is_unread(value: Any) -> bool:
    return issubclass(type(value), Unread)


def is_named_in(error: BaseException, value: Unread) -> bool:
    return type(value).__qualname__ in str(error)
