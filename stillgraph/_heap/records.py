"""What one object held when a model first came within reach of it."""

from __future__ import annotations

import copy
import gc
import operator
import re
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from itertools import chain, compress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, ClassVar

import torch

from stillgraph._heap import parts
from stillgraph._heap.parts import MISSING, Parts
from stillgraph._torch.private import storage_key

_BOOKKEEPING = {"__slotnames__", "__annotations__", "__warningregistry__"}  # Python adds these by itself
_TABLES = (dict, OrderedDict, list, set)
_BATCH_SIZE = 256
_PLAINLY_HELD = {object, SimpleNamespace, CellType, FunctionType}


class Record:
    """An object that `parts_of` can take apart."""

    foreign: Collection[Any] = ()

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.path = value, path
        self.before = self.parts()

    def changed_keys(self) -> list[Any] | None:
        """None if it is no dict with plain keys."""
        if type(self.value) not in (dict, OrderedDict, defaultdict, Counter):
            return None
        before, now = self._entries_before(), dict(self.value)
        keys = [key for key in {**before, **now} if before.get(key, MISSING) is not now.get(key, MISSING)]
        return [key for key in keys if key not in self.foreign] if all(map(parts.is_value, keys)) else None

    def leave_to_others(self, key: Any) -> None:
        """Another thread writes to that entry, so it is neither compared nor put back."""
        assert self.before is not None
        self.foreign = {*self.foreign, key}
        self.before = self._without_foreign(self.before)

    def _without_foreign(self, held: Parts) -> Parts:
        entries = {key: x for key, x in _entries_in(held).items() if key not in self.foreign}
        return [*held[:2], *entries, *entries.values(), *held[len(held) - len(held) % 2 :]]

    @property
    def watched(self) -> Any:
        """The object whose referents change whenever this one does, if there is one."""
        kind = type(self.value)
        is_plain = parts.native_base(kind) in _PLAINLY_HELD or issubclass(kind, (dict, list, set, tuple))
        return self.value if is_plain and not parts.slots_of(kind) else None

    def parts(self) -> Parts | None:
        held = parts.parts_of(self.value)
        return self._without_foreign(held) if held and self.foreign else held

    def change(self) -> Parts | None:
        """What it holds now, if that is not what it held."""
        now = self.parts()
        return None if parts.are_same(now, self.before) else now

    def restore(self) -> None:
        assert self.before is not None
        if not self.foreign:
            parts.put_back(self.value, self.before)
            return
        before = self._entries_before()
        for key in self.changed_keys() or ():
            if key in before:
                self.value[key] = before[key]
            else:
                del self.value[key]

    def accept(self) -> None:
        self.before = self.parts()

    def of_now(self) -> Record:
        """Another record, of what it holds now."""
        other = copy.copy(self)
        other.accept()
        return other

    def differences(self) -> list[tuple[str, Any, Any]]:
        """What changed, by its path, each with what was there and what is."""
        assert self.before is not None
        now = self.parts()
        assert now is not None
        if type(self.value) not in (dict, OrderedDict):
            return [(self.path, self.before, now)]
        before = self._entries_before()
        pairs = {key: (before.get(key, MISSING), self.value.get(key, MISSING)) for key in {**before, **self.value}}
        changed = [key for key, (old, new) in pairs.items() if old is not new and key not in self.foreign]
        return [(entry_path(self.path, key), *pairs[key]) for key in changed]

    def keys_set(self) -> list[Any] | None:
        """Those with another value than before, if it is a plain dict whose keys hold no objects."""
        if type(self.value) is not dict or not all(map(parts.is_value, self.value)):
            return None
        return [key for key in self.changed_keys() or () if key in self.value]

    def _entries_before(self) -> dict[Any, Any]:
        assert self.before is not None
        return _entries_in(self.before)


def _entries_in(held: Parts) -> dict[Any, Any]:
    """Of a dict's parts: its class, its attributes, its keys, its values, and a defaultdict's factory."""
    count = (len(held) - 2) // 2
    return dict(zip(held[2 : 2 + count], held[2 + count :], strict=False))


def entry_path(path: str, key: Any) -> str:
    """A path that ends in a dot is that of an object's attributes."""
    if path.endswith(".") and isinstance(key, str):
        return path if key in ("_modules", "_buffers", "_parameters") else f"{path}{key}"
    return f"{path}[{key!r}]" if parts.is_value(key) else f"{path}[...]"


def variable_of(path: str) -> str:
    """`history` of `self.tracker.history[3]`."""
    return re.sub(r"\[.*?\]", "", path).rstrip(".").rpartition(".")[2]


class TensorRecord(Record):
    """Where a tensor's entries lie. `Contents` keeps the entries."""

    def __init__(self, value: torch.Tensor, path: str) -> None:
        self.alias = value.detach()  # stays where the tensor was
        super().__init__(value, path)

    @property
    def watched(self) -> Any:
        return self.value  # that it has moved, the heap is told

    def parts(self) -> Parts:
        tensor = self.value
        return [type(tensor), parts.attributes_of(tensor), repr(geometry_of(tensor)), tensor.requires_grad]

    def differences(self) -> list[tuple[str, Any, Any]]:
        return [(self.path, self.alias, self.value.detach())]

    @property
    def has_only_new_entries(self) -> bool:
        """As after `weight.data = weight.data * mask`."""
        return all(getattr(self.value, name) == getattr(self.alias, name) for name in ("shape", "dtype", "device"))

    def restore(self) -> None:
        assert self.before is not None
        self.value.data = self.alias
        self.value.requires_grad_(self.before[-1])

    def accept(self) -> None:
        self.alias = self.value.detach()
        super().accept()


def geometry_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided or tensor.is_nested:
        return (id(tensor),)
    return storage_key(tensor), tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    whole = len(a) // 8 * 8  # wide entries compare faster
    pairs = [(x[:whole].view(torch.int64), x[whole:]) for x in (a, b)]
    return all(map(torch.equal, *pairs))


class Contents:
    """A copy of the bytes that a tensor's storage holds. Records that are open at once share it."""

    _copies: ClassVar = weakref.WeakValueDictionary[object, torch.Tensor]()

    def __init__(self, tensor: torch.Tensor, path: str) -> None:
        self.path = path
        self._bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        known = self._copies.get(key := (storage_key(tensor), tensor.device, len(self._bytes)))
        if known is None or not _same_bytes(known, self._bytes):
            known = self._copies[key] = self._bytes.clone()
        self._before = known

    @property
    def has_changed(self) -> bool:
        return not _same_bytes(self._bytes, self._before)

    def copy(self) -> torch.Tensor:
        return self._bytes.clone()

    def restore(self) -> None:
        self._bytes.copy_(self._before)


class Namespace(Record):
    """The globals of a module, or the attributes of a class."""

    def __init__(self, entries: dict[str, Any], path: str, owner: type | None = None) -> None:
        self.entries, self.owner = dict(entries), owner
        self.names: Collection[str] | None = None  # those that the model can touch; None for all
        self.spared: set[str] = set()
        self.value, self.path, self.before = entries, path, []

    def changed_names(self) -> list[str]:
        now, before = dict(self.value), self.entries
        return [
            name
            for name in {**before, **now}
            if now.get(name, MISSING) is not before.get(name, MISSING)
            and name not in _BOOKKEEPING
            and name not in self.spared
            and name not in self.foreign
            and (self.names is None or name in self.names)
        ]

    def changed_keys(self) -> list[Any] | None:
        return self.changed_names()

    def leave_to_others(self, key: Any) -> None:
        self.foreign = {*self.foreign, key}

    def keys_set(self) -> list[Any] | None:
        return None if self.owner else [name for name in self.changed_names() if name in self.value]

    def parts(self) -> Parts:
        return [part for name in self.changed_names() for part in (name, self.value.get(name, MISSING))]

    def restore(self) -> None:
        for name in self.changed_names():
            if self.owner is None and name in self.entries:
                self.value[name] = self.entries[name]
            elif self.owner is None:
                del self.value[name]
            elif name in self.entries:
                type.__setattr__(self.owner, name, self.entries[name])
            else:
                type.__delattr__(self.owner, name)

    def accept(self) -> None:
        self.entries = dict(self.value)

    def differences(self) -> list[tuple[str, Any, Any]]:
        return [
            (f"{self.path}{name}", self.entries.get(name, MISSING), self.value.get(name, MISSING))
            for name in self.changed_names()
        ]


class _Batch:
    """Tells at C's speed that none of its records has changed since the last look."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._objects: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._sized: list[Any] = []
        self._seen: tuple[list[Any], list[int]] = ([], [])
        self._changed: list[Record] | None = None

    def add(self, record: Record) -> None:
        watched = record.watched
        self.records.append(record)
        self._objects.append(watched)
        if issubclass(type(watched), dict):
            self._dicts.append(watched)
        if issubclass(type(watched), (dict, list, set)):
            self._sized.append(watched)
        self.forget()

    def forget(self) -> None:
        self._changed = None

    def changed(self) -> list[Record]:
        held = [*gc.get_referents(*self._objects), *chain.from_iterable(self._dicts)]
        lengths, (held_then, lengths_then) = [len(held), *map(len, self._sized)], self._seen
        if self._changed is None or lengths != lengths_then or not all(map(operator.is_, held, held_then)):
            self._seen = held, lengths
            self._changed = [record for record in self.records if record.change() is not None]
        return self._changed


class Pool:
    """Records that are asked for their changes together, and often."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        self._others: list[Record] = []
        self._empty: list[Record] = []  # most of a module's tables are, and those are the quickest to look at
        self._empty_values: list[Any] = []

    def add(self, record: Record) -> None:
        if record.watched is None:
            self._others.append(record)
            return
        if type(record) is Record and type(record.value) in _TABLES and not record.value:
            self._empty.append(record)
            self._empty_values.append(record.value)
            return
        if not self._batches or len(self._batches[-1].records) == _BATCH_SIZE:
            self._batches.append(_Batch())
        self._batches[-1].add(record)

    def changed(self) -> list[Record]:
        found = [record for batch in self._batches for record in batch.changed()]
        others = [*self._others, *compress(self._empty, self._empty_values)]
        return found + [record for record in others if record.change() is not None]

    def accept(self, record: Record) -> None:
        """Takes what it holds now for what it held."""
        record.accept()
        if record in self._empty:
            self._empty_values.pop(self._empty.index(record))
            self._empty.remove(record)
            self._others.append(record)
        self.forget()

    def forget(self) -> None:
        """For when what counts as a change is no longer the same."""
        for batch in self._batches:
            batch.forget()
