"""Replacements for functions, in force only while a model is captured, and only in that thread."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from stillgraph._base.errors import UsageError, first_line

F = TypeVar("F", bound=Callable[..., Any])
ENTRY_POINT_GROUP = "stillgraph.hooks"


@dataclass(frozen=True)
class Hook:
    """A function that takes the place of the one at a dotted path."""

    target: str
    replacement: Callable[..., Any]

    @property
    def name(self) -> str:
        function = self.replacement
        return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"

    @property
    def is_built_in(self) -> bool:
        return self.name.startswith("stillgraph.")


_REGISTRY: dict[str, Hook] = {}


def hook(target: str) -> Callable[[F], F]:
    """Replaces the function or method at the dotted path `target` during every export.

    The decorated function gets the original first, then the call's own arguments. A later hook for
    the same target takes the place of an earlier one.
    """
    if not isinstance(target, str) or "." not in target:
        raise UsageError('hook() takes a dotted path, as in @stillgraph.hook("package.module.function").')

    def register(replacement: F) -> F:
        new = Hook(target, replacement)
        if not new.is_built_in or target not in _REGISTRY:
            _REGISTRY[target] = new
        return replacement

    return register


@functools.cache
def _load_packaged() -> None:
    for name in ("photos", "random", "torch", "torchvision", "transformers"):
        importlib.import_module(f"{__package__}.for_{name}")  # they register
    for name in ("opencv", "scipy"):
        importlib.import_module(f"stillgraph.exporters.from_numpy.for_{name}")

    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise UsageError(
                f"The hooks of the entry point {entry.name} = {entry.value} do not load ({first_line(error)}). "
                "Repair or uninstall that package."
            ) from error


def _is_in_use(entry: Hook) -> bool:
    """These packages are no dependencies, and their private methods come and go."""
    if not (entry.is_built_in and entry.target.startswith(("transformers.", "cv2.", "scipy.", "PIL."))):
        return True
    path, _, name = entry.target.rpartition(".")
    module, _, attribute = path.rpartition(".")
    return hasattr(sys.modules.get(path) or getattr(sys.modules.get(module), attribute, None), name)


def registered() -> list[Hook]:
    """Ours first, so that a user's hook on the same function wraps it."""
    _load_packaged()
    return sorted(filter(_is_in_use, _REGISTRY.values()), key=lambda entry: not entry.is_built_in)
