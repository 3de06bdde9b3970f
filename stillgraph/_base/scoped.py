"""Settings that hold inside a `with` block, and no longer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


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
