"""Settings that hold inside a `with` block, and no longer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

VARIABLES: set[ContextVar[Any]] = set()  # ours, as against a model's


def variable(name: str) -> ContextVar[Any]:
    VARIABLES.add(made := ContextVar[Any](f"stillgraph {name}"))
    return made


_PROVIDED: ContextVar[Mapping[type, Any]] = variable("provided")
_NOTHING: Mapping[type, Any] = {}


def providing(objects: Mapping[type, Any], alone: bool = False) -> contextlib.AbstractContextManager[object]:
    """Makes each object the one that `find` gives for its class. With `alone`, it gives no others.

    The model calls torch and the stand-ins, and those call us, so no argument can lead from there to the run.
    """
    return value(_PROVIDED, objects if alone else {**_PROVIDED.get(_NOTHING), **objects})


def find(kind: type[T]) -> T | None:
    return _PROVIDED.get(_NOTHING).get(kind)


def get(kind: type[T]) -> T:
    if (found := find(kind)) is None:
        raise RuntimeError("This value was made during an export, and has no data outside it or in another thread.")
    return found


@contextlib.contextmanager
def value(variable: ContextVar[T], new: T) -> Iterator[T]:
    token = variable.set(new)
    try:
        yield new
    finally:
        variable.reset(token)


@contextlib.contextmanager
def environment_default(name: str, default: str) -> Iterator[None]:
    """For a library that has no other way to be told. A value that the user has set stays."""
    was_set = name in os.environ
    os.environ.setdefault(name, default)
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
