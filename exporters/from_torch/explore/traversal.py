"""The walk over all that a running model holds. Describing a state and surveying it both go this way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._python.callers import HiddenState
from stillgraph.rewrites.ir.graph import Node

T = TypeVar("T")


def walk(roots: Iterable[T], visit: Callable[[T], Sequence[T]]) -> None:
    """Depth first, and in order. `visit` gives what an object holds."""
    todo = list(roots)[::-1]
    while todo:
        todo += reversed(visit(todo.pop()))


def is_fixed(value: Any, heap: Heap) -> bool:
    """Whether it equals only itself, and holds nothing of this run but by way of the heap's records."""
    kind = type(value)
    return value in heap or kind is Node or issubclass(kind, (type, ModuleType)) or parts.is_inert(value)


def parts_of(value: Any) -> parts.Parts:
    if (found := parts.parts_of(value)) is None:
        raise HiddenState(f"the model holds a {type(value).__qualname__}, whose state cannot be seen")
    return found
