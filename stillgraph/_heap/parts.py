"""Takes a Python object apart into all that it holds, and puts it back together.

Only the types that are listed here can be seen through. For any other, `parts_of` gives None.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import io
import itertools
import logging
import pickle
import random
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from stillgraph._heap.effects import is_trusted_package
from stillgraph._torch.private import GUARD_TYPES, OPERATOR_TYPES, is_packed_weight

Parts = list[Any]
T = TypeVar("T")

MISSING = object()
CACHE: Any = type(functools.cache(int))
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_VALUES = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_VALUE_IDS = frozenset(map(id, _VALUES))  # by id, since a stand-in's class claims to equal its model

# These hold nothing that a model can change and read back.
_INERT = (
    *(type(Ellipsis), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch.iinfo,
        torch.Generator,
        torch.jit.ScriptFunction,
        *OPERATOR_TYPES,
    ),
    *(np.dtype, np.ufunc, type(np.sum), re.Pattern, logging.Logger, logging.Handler),
    *(type(threading.Lock()), type(threading.RLock())),
    contextvars.ContextVar,  # its value is in the context, of which each run has its own
)
_INERT_NAMES = {"_abc_data", "_tuplegetter", "instancemethod"}
_PICKLED_MODULES = {"itertools", "operator", "_operator", "datetime", "decimal", "collections", "_collections"}
_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


def is_value(value: Any) -> bool:
    """Whether it is immutable, holds no other object, and compares by value."""
    return id(type(value)) in _VALUE_IDS


class AroundModel:
    """A caller of the user's model. Other objects of ours are not looked into."""

    model: Any


class StandInClass(type):
    """The metaclass of all that a capture gives a model in the place of its values."""

    is_array = False  # its instances hold the entries of a NumPy array


def is_stand_in(value: Any) -> bool:
    return issubclass(type(type(value)), StandInClass)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_value(a) and bool(a == b) and repr(a) == repr(b))


def are_same(a: Parts | None, b: Parts | None) -> bool:
    return a is b if a is None or b is None else len(a) == len(b) and all(map(is_same, a, b))


@by_class
def _is_inert_class(kind: type) -> bool:
    is_native_enum = not is_python_class(kind) and hasattr(kind, "__members__")
    return issubclass(kind, _INERT) or kind.__name__ in _INERT_NAMES or kind.__module__ == "typing" or is_native_enum


def is_inert(value: Any) -> bool:
    kind = type(value)
    if kind is object or _is_inert_class(kind) or is_packed_weight(value):
        return True
    if kind.__name__ == "cython_function_or_method":  # its calls cannot be seen, and it may keep anything
        return is_trusted_package(value.__module__)
    if issubclass(kind, io.IOBase):
        return value is sys.stdout or value is sys.stderr or value.closed or not value.readable()
    return False


def is_python_class(kind: type) -> bool:
    has_native_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES) == _HEAP_TYPE and not has_native_new


@by_class
def native_base(kind: type) -> type:
    """The class, written in C, that holds whatever is not in the attributes."""
    return next(base for base in kind.__mro__ if not is_python_class(base))


@by_class
def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in reversed(kind.__mro__) if is_python_class(base) for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def slot_value(slot: types.MemberDescriptorType, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def attributes_of(value: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return vars(value) if isinstance(value, threading.local) else None
    return found if issubclass(type(found), dict) else None


def _flat(reduced: Any) -> Iterator[Any]:
    if type(reduced) is tuple:
        yield len(reduced)
        for part in reduced:
            yield from _flat(part)
    else:
        yield reduced


def _pickled_state(value: Any) -> Parts | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # itertools loses its pickling in Python 3.14
            base: Any = native_base(type(value))
            return list(_flat(base.__reduce__(value)[1:]))
    except TypeError:
        return None


def _rest_of_iterator(value: Any) -> Parts:
    """For iterators over a dict or set, which pickle as a copy of what is left."""
    try:
        rest = value.__reduce__()[1][0]
    except RuntimeError:  # its container changed size, so it raises from now on
        return []
    return [*(source for source in gc.get_referents(value) if isinstance(source, (dict, set))), len(rest)]


def _of_generator(value: types.GeneratorType[Any, Any, Any]) -> Parts:
    frame = value.gi_frame
    if frame is None or value.gi_running:  # a running one is on the call stack
        return [frame is None]
    names = " ".join(frame.f_locals)
    held = [part for part in gc.get_referents(value) if part is not frame]
    while held[-1] is None:  # one more, once anything that it called has handled an exception
        held.pop()
    return [frame.f_lasti, names, *held]


def _of_array(value: np.ndarray[Any, Any]) -> Parts:
    base = value.base
    offset = value.ctypes.data - base.ctypes.data if isinstance(base, np.ndarray) else 0
    content = list(value.flat) if value.dtype.hasobject else [value.tobytes()]
    return [repr((value.dtype, value.shape, value.strides, offset)), base, *content]


def _of_function(value: types.FunctionType) -> Parts:
    return [value.__defaults__, value.__kwdefaults__, value.__closure__]


def _table_of_cache(value: Any) -> dict[Any, Any]:
    return next(part for part in reversed(gc.get_referents(value)) if type(part) is dict and part is not vars(value))


def keys_of_cache(value: Any) -> list[Any]:
    return list(_table_of_cache(value))


def _of_cache(value: Any) -> Parts:
    """Its function, keys and results. A bounded cache holds those itself, and the links between them in a dict."""
    held = [part for part in gc.get_referents(value) if part is not vars(value) and not isinstance(part, type)]
    table = _table_of_cache(value)
    entries = [*table, *table.values()] if value.cache_info().maxsize is None else []
    return [*(part for part in held if part is not table), *entries]


def _of_dict(kind: Any) -> Callable[[Any], Parts]:
    return lambda value: [*kind.keys(value), *kind.values(value)]


def _of_items(kind: Any) -> Callable[[Any], Parts]:
    return lambda value: list(kind.__iter__(value))


def _members(*names: str) -> Callable[[Any], Parts]:
    return lambda value: [getattr(value, name) for name in names]


_CONTENTS: dict[type, Callable[[Any], Parts | None]] = {
    **{kind: lambda value: [] for kind in (object, types.SimpleNamespace, threading.local)},
    **{kind: _of_dict(kind) for kind in (dict, collections.OrderedDict)},
    collections.defaultdict: lambda value: [*_of_dict(dict)(value), value.default_factory],
    **{kind: _of_items(kind) for kind in (list, set, frozenset)},
    collections.deque: lambda value: [*collections.deque.__iter__(value), value.maxlen],
    **{kind: lambda value, kind=kind: [kind.__repr__(value)] for kind in (int, float, str, bytes)},
    bytearray: lambda value: [bytes(value)],
    array.array: lambda value: [value.tobytes(), value.typecode],
    io.StringIO: lambda value: [value.getvalue(), value.tell()],
    io.BytesIO: lambda value: [value.getvalue(), value.tell()],
    np.ndarray: _of_array,
    slice: _members("start", "stop", "step"),
    functools.partial: _members("func", "args", "keywords"),
    property: _members("fget", "fset", "fdel"),
    staticmethod: _members("__func__"),
    classmethod: _members("__func__"),
    super: _members("__thisclass__", "__self__"),
    re.Match: _members("re", "string", "pos", "regs"),
    contextvars.Token: lambda value: [value.var, MISSING if value.old_value is value.MISSING else value.old_value],
    weakref.ReferenceType: lambda value: [value()],
    types.FunctionType: _of_function,
    types.MethodType: _members("__func__", "__self__"),
    types.BuiltinFunctionType: _members("__qualname__", "__self__"),
    types.MethodWrapperType: _members("__qualname__", "__self__"),
    types.GeneratorType: _of_generator,
    types.CellType: gc.get_referents,
    types.MappingProxyType: gc.get_referents,
    np.random.Generator: _members("bit_generator"),
    CACHE: _of_cache,
    itertools.count: lambda value: [repr(value)],
}
for _mapping in ({0: 0}, collections.OrderedDict({0: 0})):
    for _view in (_mapping.keys(), _mapping.values(), _mapping.items()):
        _CONTENTS[type(_view)] = gc.get_referents
        _CONTENTS[type(iter(_view))] = _CONTENTS[type(reversed(_view))] = _rest_of_iterator
_CONTENTS[type(iter({0}))] = _rest_of_iterator
_CONTENTS[type(iter(collections.OrderedDict()))] = lambda value: [
    *(part for part in gc.get_referents(value) if isinstance(part, collections.OrderedDict)),
    tuple(value.__reduce__()[1][0]),  # the class does not tell keys from values
]


def contents_of(value: Any) -> Parts | None:
    """What the object's native base holds."""
    kind = native_base(type(value))
    if kind in _CONTENTS:
        return _CONTENTS[kind](value)
    if issubclass(kind, tuple):
        return list(tuple.__iter__(value))
    if issubclass(kind, np.generic):
        return [value.tobytes()]
    if issubclass(kind, BaseException):
        return [*_flat(value.args), value.__cause__, value.__context__, getattr(value, "value", None)]
    if isinstance(value, GENERATORS):
        return [pickle.dumps(value)]
    is_iterator = kind.__module__ == "builtins" and hasattr(kind, "__next__")
    return _pickled_state(value) if is_iterator or kind.__module__ in _PICKLED_MODULES else None


def parts_of(value: Any) -> Parts | None:
    """Its class, its attributes' dict, its slots, then its contents."""
    kind = type(value)
    if kind is dict or kind is collections.OrderedDict:  # the most common by far
        return [kind, attributes_of(value) if kind is not dict else None, *value, *value.values()]
    if kind in GUARD_TYPES:  # what they switch on is read from torch's settings
        return [kind, None]
    contents = contents_of(value)
    if contents is None:
        return None
    return [kind, attributes_of(value), *(slot_value(slot, value) for slot in slots_of(kind)), *contents]


def reachable(value: Any, stays: Callable[[Any], bool]) -> Iterator[Any]:
    """`value` and all objects inside it, but not inside those that `stays` is true of."""
    todo, seen = [value], dict[int, Any]()
    while todo:
        if not is_value(part := todo.pop()) and id(part) not in seen:
            seen[id(part)] = part
            yield part
            is_closed = stays(part) or is_inert(part) or issubclass(type(part), (type, types.ModuleType, torch.Tensor))
            todo += [] if is_closed else parts_of(part) or []


def _refill_dict(value: Any, contents: Parts) -> None:
    kind: Any = native_base(type(value))
    half = len(contents) // 2
    if not are_same(list(kind.keys(value)), contents[:half]):  # else no other thread finds it empty meanwhile
        kind.clear(value)
    for key, entry in zip(contents[:half], contents[half:], strict=False):
        kind.__setitem__(value, key, entry)


def _refill(add: Callable[[Any, Sequence[Any]], None], spare: int = 0) -> Callable[[Any, Parts], None]:
    def refill(value: Any, contents: Parts) -> None:
        native_base(type(value)).clear(value)  # type: ignore[attr-defined]
        add(value, contents[: len(contents) - spare])

    return refill


def _refill_cell(cell: types.CellType, contents: Parts) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _refill_array(value: Any, contents: Parts) -> None:
    value.flat = contents[2:] if value.dtype.hasobject else np.frombuffer(contents[2], value.dtype)


def _refill_function(value: types.FunctionType, contents: Parts) -> None:
    value.__defaults__, value.__kwdefaults__ = contents[:2]


def _refill_stream(value: Any, contents: Parts) -> None:
    value.seek(0)
    value.truncate()
    value.write(contents[0])
    value.seek(contents[1])


_REFILLS: dict[type, Callable[[Any, Parts], None]] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), _refill_dict),
    list: _refill(list.extend),
    set: _refill(set.update),
    collections.deque: _refill(collections.deque.extend, spare=1),
    bytearray: lambda value, contents: value.__setitem__(slice(None), contents[0]),
    array.array: lambda value, contents: value.__setitem__(slice(None), array.array(value.typecode, contents[0])),
    io.StringIO: _refill_stream,
    io.BytesIO: _refill_stream,
    np.ndarray: _refill_array,
    types.CellType: _refill_cell,
    types.FunctionType: _refill_function,
    CACHE: lambda value, contents: value.cache_clear(),
    **{kind: lambda value, contents: None for kind in (object, types.SimpleNamespace, threading.local)},
}


def is_restorable(value: Any) -> bool:
    return native_base(type(value)) in _REFILLS and type(value) not in GUARD_TYPES


def is_iterator(value: Any) -> bool:
    """It changes, and cannot go back. All else that is listed is restorable or immutable."""
    return hasattr(native_base(type(value)), "__next__") and not is_restorable(value)


def put_back(value: Any, parts: Parts) -> None:
    """Makes a restorable `value` what `parts_of` found."""
    kind, attributes, *rest = parts
    if type(value) is not kind:
        object.__setattr__(value, "__class__", kind)
    if attributes_of(value) is not attributes:
        object.__setattr__(value, "__dict__", attributes)
    slots = slots_of(kind)
    for slot, held in zip(slots, rest, strict=False):
        if held is not MISSING:
            slot.__set__(value, held)
        elif slot_value(slot, value) is not MISSING:
            slot.__delete__(value)
    put_contents(value, rest[len(slots) :])


def put_contents(value: Any, contents: Parts) -> None:
    if not are_same(contents_of(value), contents):
        _REFILLS[native_base(type(value))](value, contents)
