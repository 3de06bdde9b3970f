"""Builds dataclasses from stored JSON, and holds each value to its field's annotation."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_annotations: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def record_from(cls: type[T], stored: object, where: str = "") -> T:
    """Unknown keys are ignored, since a later release may add some. A `ValueError` names the first key at fault."""
    entries, values = _of_kind(dict, stored, where or "it"), {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        key = f"{where}.{field.name}".lstrip(".")
        if field.name in entries:
            values[field.name] = value_from(_annotations(cls)[field.name], entries[field.name], key)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{key} is missing")
    return cls(**values)


def value_from(annotation: Any, stored: Any, where: str) -> Any:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return record_from(annotation, stored, where)
    if isinstance(annotation, enum.EnumType):
        return annotation(_of_kind(str, stored, where))
    if origin in (types.UnionType, typing.Union):
        (present,) = (part for part in parts if part is not types.NoneType)
        return None if stored is None else value_from(present, stored, where)
    if origin is Literal:
        if stored not in parts:
            raise _unexpected(where, stored, " or ".join(map(json.dumps, parts)))
        return stored
    if origin is dict:
        return {key: value_from(parts[1], x, f"{where}.{key}") for key, x in _of_kind(dict, stored, where).items()}
    if origin in (list, tuple):
        items = _of_kind(list, stored, where)
        if origin is tuple and len(items) != len(parts):
            raise _unexpected(where, stored, f"a list of {len(parts)}")
        return origin(value_from(parts[at % len(parts)], x, f"{where}[{at}]") for at, x in enumerate(items))
    return stored if annotation is Any else _of_kind(annotation, stored, where)


def _of_kind(kind: type, stored: Any, where: str) -> Any:
    is_number = type(stored) is int or (type(stored) is float and math.isfinite(stored))
    if not (is_number if kind is float else type(stored) is kind):
        raise _unexpected(where, stored, _KINDS[kind])
    return stored


def _unexpected(where: str, stored: object, expected: str) -> ValueError:
    return ValueError(f"{where} is {json.dumps(stored)[:40]}, and not {expected}")
