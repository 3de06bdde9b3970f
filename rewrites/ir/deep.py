"""Recursion along a graph of any depth, within Python's usual recursion limit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_LEVELS = 40  # each takes several of Python's 1,000 frames


class _TooDeep(BaseException):
    def __init__(self, call: Callable[[], object]) -> None:
        self.call = call


class Memo:
    """Remembers results. A call that would nest too deep is made first from the top, and its callers start again.

    So a function must be able to run twice up to the point where it recurses.
    """

    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}
        self._depth = 0

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key in self.known:
            return self.known[key]
        call = functools.partial(self._computed, key, compute)
        if self._depth >= _LEVELS:
            raise _TooDeep(call)
        if self._depth:
            return call()
        waiting: list[Callable[[], object]] = [call]
        while waiting:
            try:
                waiting[-1]()
                waiting.pop()
            except _TooDeep as deeper:
                waiting.append(deeper.call)
        return self.known[key]

    def _computed(self, key: Any, compute: Callable[[], Any]) -> Any:
        self._depth += 1
        try:
            result = self.known[key] = compute()
            return result
        finally:
            self._depth -= 1

    def remembering(self, function: F) -> F:
        """`function`, by way of this memo. Functions that call each other share one."""
        return cast(F, lambda *args: self.get((function, *args), lambda: function(*args)))
