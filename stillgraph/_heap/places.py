"""The places in which a call leaves something: an attribute, a variable, an entry, or a container's contents."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import CellType
from typing import Any

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._heap.parts import MISSING
from stillgraph._heap.records import Namespace, Record, entry_path


@dataclass(frozen=True, eq=False)
class Place:
    """A location that holds one object."""

    path: str
    key: Hashable
    initial: Any  # MISSING where it did not exist
    get: Callable[[], Any]
    put: Callable[[Any], object]
    holds_items: bool = False  # its value is a list of the contents, and no object of the model's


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
    if now[1] is not record.before[1] or slots != parts.slots_of(record.before[0]):
        raise NoPlace
    if now[0] is not record.before[0]:  # as a lazy module's first call does
        become = functools.partial(object.__setattr__, value, "__class__")
        yield Place(f"{record.path}.__class__", (id(value), "__class__"), record.before[0], lambda: type(value), become)
    for slot, old, new in zip(slots, record.before[2:], now[2:], strict=False):
        if not parts.is_same(old, new):
            yield _slot(f"{record.path}.{slot.__name__}", slot, value, old)
    before, now = record.before[2 + len(slots) :], now[2 + len(slots) :]
    if parts.are_same(before, now):
        return
    if issubclass(kind, dict) and (keys := _keys_of_entries(record, before)) is not None:
        initial = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=False))
        yield from (_entry(entry_path(record.path, key), value, key, initial.get(key, MISSING)) for key in keys)
    elif kind in (list, deque):
        items = before[:-1] if kind is deque else before
        yield Place(record.path, id(value), items, lambda: list(value), functools.partial(_refill, value), True)
    elif kind is CellType:
        get, put = functools.partial(_in_cell, value), functools.partial(_put_in_cell, value)
        yield Place(record.path, id(value), next(iter(before), MISSING), get, put)
    elif parts.is_restorable(value):
        refill = functools.partial(parts.put_contents, value)
        yield Place(record.path, id(value), before, lambda: parts.contents_of(value), refill, True)
    else:
        raise NoPlace


def _keys_of_entries(record: Record, held: list[Any]) -> list[Any] | None:
    """Those that have changed. None where the order has too, or an object is a key."""
    table, before = record.value, dict(zip(held[: len(held) // 2], held[len(held) // 2 :], strict=False))
    if not all(map(parts.is_value, (*table, *before))):
        return None
    changed = [
        key
        for key in {**before, **table}
        if not parts.is_same(before.get(key, MISSING), table.get(key, MISSING)) and key not in record.foreign
    ]
    is_in_order = [key for key in before if key in table] == [key for key in table if key in before]
    return changed if is_in_order else None


def places_holding(heap: Heap, value: Any) -> list[Place] | None:
    """All known references to an object. None if some cannot be given another object."""
    found: list[Place] = []
    for holder in heap.holders_of(value):
        table = holder.value if type(holder) is Namespace else holder if isinstance(holder, dict) else None
        if type(holder) is CellType:
            get, put = functools.partial(_in_cell, holder), functools.partial(_put_in_cell, holder)
            found.append(Place("", id(holder), value, get, put))
        elif table is not None:
            owner = holder.owner if type(holder) is Namespace else None
            found += [_entry("", table, key, value, owner) for key, held in dict.items(table) if held is value]
        elif slots := [slot for slot in parts.slots_of(type(holder)) if parts.slot_value(slot, holder) is value]:
            found += [_slot("", slot, holder, value) for slot in slots]
        elif not any(held is value for held in (parts.attributes_of(holder) or {}).values()):
            return None
    return found or None


@contextlib.contextmanager
def putting_back(heap: Heap) -> Iterator[None]:
    """Around all runs. Where it can, it puts a new iterator in the place of one that they have advanced."""
    try:
        yield
    finally:
        advanced = heap.advanced_iterators()
        heap.restore()
        for record, again in ((record, rewind()) for record, rewind in advanced.items() if rewind):
            for place in places_holding(heap, record.value) or ():
                place.put(again)


def _slot(path: str, slot: Any, owner: Any, initial: Any) -> Place:
    get, put = functools.partial(parts.slot_value, slot, owner), functools.partial(_put_in_slot, slot, owner)
    return Place(path, (id(owner), slot), initial, get, put)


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
