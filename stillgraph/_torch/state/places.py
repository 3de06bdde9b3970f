"""The places in which a call leaves something: an attribute, a variable, an entry, or the items of a list."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import CellType
from typing import Any

from stillgraph._torch.state import parts
from stillgraph._torch.state.parts import MISSING
from stillgraph._torch.state.records import Namespace, Record, entry_path


@dataclass(frozen=True, eq=False)
class Place:
    path: str
    key: Hashable
    initial: Any  # MISSING where it did not exist
    get: Callable[[], Any]
    put: Callable[[Any], object]
    holds_items: bool = False


class NoPlace(Exception):
    """The object has changed in another way."""


def places_in(record: Record) -> Iterator[Place]:
    """Those of a changed object that are not as they were."""
    value, kind = record.value, parts.native_base(type(record.value))
    if isinstance(record, Namespace):
        for name in record.changed_names():
            yield _entry(f"{record.path}{name}", value, name, record.entries.get(name, MISSING), record.owner)
        return
    now, slots = record.parts(), parts.slots_of(type(value))
    assert now is not None and record.before is not None
    if not parts.are_same(now[:2], record.before[:2]):
        raise NoPlace
    for slot, old, new in zip(slots, record.before[2:], now[2:], strict=False):
        if not parts.is_same(old, new):
            get, put = functools.partial(parts.slot_value, slot, value), functools.partial(_put_in_slot, slot, value)
            yield Place(f"{record.path}.{slot.__name__}", (id(value), slot), old, get, put)
    before, now = record.before[2 + len(slots) :], now[2 + len(slots) :]
    if parts.are_same(before, now):
        return
    if issubclass(kind, dict):
        yield from _entries(record, dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=False)))
    elif kind in (list, deque):
        items = before[:-1] if kind is deque else before
        yield Place(record.path, id(value), items, lambda: list(value), functools.partial(_refill, value), True)
    elif kind is CellType:
        get, put = functools.partial(_in_cell, value), functools.partial(_put_in_cell, value)
        yield Place(record.path, id(value), next(iter(before), MISSING), get, put)
    else:
        raise NoPlace


def _entries(record: Record, before: dict[Any, Any]) -> Iterator[Place]:
    table = record.value
    changed = [
        key for key in {**before, **table} if not parts.is_same(before.get(key, MISSING), table.get(key, MISSING))
    ]
    is_in_order = [key for key in before if key in table] == [key for key in table if key in before]
    if not is_in_order or not all(map(parts.is_value, changed)):
        raise NoPlace
    for key in changed:
        yield _entry(entry_path(record.path, key), table, key, before.get(key, MISSING))


def _entry(path: str, table: dict[Any, Any], key: Any, initial: Any, owner: type | None = None) -> Place:
    def put(value: Any) -> None:
        if owner is not None and value is not MISSING:
            type.__setattr__(owner, key, value)
        elif owner is not None and key in table:
            type.__delattr__(owner, key)
        elif value is not MISSING:
            table[key] = value
        else:
            table.pop(key, None)

    return Place(path, (id(table), key), initial, lambda: table.get(key, MISSING), put)


def _put_in_slot(slot: Any, owner: Any, value: Any) -> None:
    if value is not MISSING:
        slot.__set__(owner, value)
    elif parts.slot_value(slot, owner) is not MISSING:
        slot.__delete__(owner)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    container.extend(items)


def _in_cell(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return MISSING


def _put_in_cell(cell: CellType, value: Any) -> None:
    if value is not MISSING:
        cell.cell_contents = value
    elif _in_cell(cell) is not MISSING:
        del cell.cell_contents
