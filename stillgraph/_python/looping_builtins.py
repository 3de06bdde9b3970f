"""`sum`, `list`, `zip` and their like, written in Python, for iterators that may branch on the data.

In C they keep their progress out of sight, so no paths join below them. Here it is in variables, which a capture reads
and replaces as it does the model's. These frames count as Python's own. Each function does what its original does.
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, GeneratorType, MethodType
from typing import Any

from stillgraph._python.versions import PYTHON

_NOTHING: Any = object()


def runs_python(iterator: Any) -> bool:
    """Whether a step of it may."""
    kind = builtins.type(iterator)
    if kind is enumerate:
        return runs_python(iterator.__reduce__()[1][0])
    return kind is GeneratorType or isinstance(getattr(kind, "__next__", None), FunctionType)


def _sum(*args: Any, **kwargs: Any) -> Any:
    if not args or kwargs.keys() - {"start"} or builtins.len((*args, *kwargs)) > 2:
        return builtins.sum(*args, **kwargs)
    items, (total, *_) = iter(args[0]), (*args[1:], *kwargs.values(), 0)
    if not runs_python(items) or isinstance(total, (str, bytes, bytearray)):
        return builtins.sum(items, total)
    for item in items:
        if PYTHON.compensates_sums and (_is_plain_float(item) or _is_plain_float(total)):
            return builtins.sum(itertools.chain([item], items), total)
        total = total + item
    return total


def _is_plain_float(value: Any) -> bool:
    return builtins.type(value) is float or builtins.type(value) is complex


def extreme_of(
    items: Iterator[Any],
    beats: Callable[[Any, Any], Any],
    key: Callable[[Any], Any] | None,
    without_a_branch: Callable[[Any, Any], Any],
) -> list[Any]:
    """The first item that no other beats, if there is any. `without_a_branch` gives the better of two, or None."""
    best = best_rank = _NOTHING
    for item in items:
        rank = item if key is None else key(item)
        if best is _NOTHING:
            best, best_rank = item, rank
        elif key is None and (better := without_a_branch(best, item)) is not None:
            best = best_rank = better
        elif beats(rank, best_rank):
            best, best_rank = item, rank
    return [] if best is _NOTHING else [best]


def collected(items: Iterable[Any]) -> list[Any]:
    found = []  # a comprehension would keep it where it cannot be replaced
    for item in items:
        found.append(item)
    return found


def enumerated(items: Iterator[Any], count: Any) -> Iterator[tuple[Any, Any]]:
    for item in items:
        yield count, item
        count = count + 1


def _is_one_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Or an iterator of ours. `list` asks any other for its length first."""
    return not kwargs and builtins.len(args) == 1 and builtins.type(args[0]) in (GeneratorType, *ORIGINALS)


class Collected:
    """An argument of `list` that already holds what is to take the list's place."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _list(*args: Any, **kwargs: Any) -> Any:
    if args and builtins.type(args[0]) is Collected:
        return args[0].value
    return collected(args[0]) if _is_one_generator(args, kwargs) else builtins.list(*args, **kwargs)


def _tuple(*args: Any, **kwargs: Any) -> Any:
    return builtins.tuple(collected(args[0])) if _is_one_generator(args, kwargs) else builtins.tuple(*args, **kwargs)


class _Extending:
    def __init__(self, target: list[Any]) -> None:
        self.target = target

    def extend(self, items: Iterable[Any], /) -> None:
        for item in items:
            self.target.append(item)


def extending(target: Any) -> Any:
    """For an object whose `extend` is about to be called with a generator."""
    return _Extending(target) if builtins.type(target) is list else target


class _Stepping:
    """An iterator's twin. Its native base holds the arguments, so it is copied and shown as the original is."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        original = cls.__bases__[-1]
        cls.__module__, cls.__name__, cls.__qualname__ = "builtins", original.__name__, original.__name__

    __class__ = property(lambda self: ORIGINALS[builtins.type(self)])

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, *super().__reduce__()[1:]


class _Map(_Stepping, map):  # type: ignore[type-arg]
    __slots__ = ()

    def __next__(self) -> Any:
        function, items = self.__reduce__()[1]
        return function(next(items))


class _Filter(_Stepping, filter):  # type: ignore[type-arg]
    __slots__ = ()

    def __next__(self) -> Any:
        accepts, items = self.__reduce__()[1]
        for item in items:
            if item if accepts is None else accepts(item):
                return item
        raise StopIteration


class _Zip(_Stepping, zip):  # type: ignore[type-arg]
    __slots__ = ()

    def __next__(self) -> Any:
        _, iterators, *is_strict = self.__reduce__()
        row: tuple[Any, ...] = ()
        for iterator in iterators:
            item = next(iterator, _NOTHING)
            if item is _NOTHING:  # the original ends it, or raises for unequal lengths
                rest = iterators[builtins.len(row) + 1 :]
                return next(builtins.zip(*([x] for x in row), (), *rest, strict=any(is_strict)))
            row = (*row, item)
        return row


def _calling(original: Any, own: Any) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if kwargs or builtins.len(args) != 2:
            return original(*args, **kwargs)
        function, items = args[0], iter(args[1])
        is_python = isinstance(function, (FunctionType, MethodType)) or runs_python(items)
        return (own if is_python else original)(function, items)

    return replacement


def _zip(*args: Any, **kwargs: Any) -> Any:
    plain = builtins.zip(*args, **kwargs)  # noqa: B905 (the caller decides)
    iterators = plain.__reduce__()[1]
    return _Zip(*iterators, **kwargs) if any(builtins.map(runs_python, iterators)) else plain


ORIGINALS: dict[type, type] = {_Map: map, _Filter: filter, _Zip: zip}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    sum: _sum,
    list: _list,
    tuple: _tuple,
    map: _calling(map, _Map),
    filter: _calling(filter, _Filter),
    zip: _zip,
}
