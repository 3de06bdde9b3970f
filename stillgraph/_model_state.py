"""Runs a user's model for inference and leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

_CONTAINERS = (dict, list, set, deque)


def modules_of(model: Any) -> list[torch.nn.Module]:
    """The model's modules; for a function, those that it refers to."""
    found: dict[int, torch.nn.Module] = {}
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, torch.nn.Module):
            found.update({id(module): module for module in value.modules()})
        elif depth and id(value) not in seen:
            seen.add(id(value))
            for part in _references(value):
                visit(part, depth - 1)

    visit(model, 4)
    return list(found.values())


def _references(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        codes = [value.__code__, *(c for c in value.__code__.co_consts if isinstance(c, types.CodeType))]
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        return [*named, *cells, *(value.__defaults__ or ())]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)[:1024]
    return list(vars(value).values()) if _is_plain_object(value) else []


def _is_plain_object(value: Any) -> bool:
    opaque = (type, types.ModuleType, types.FunctionType, torch.Tensor, torch.nn.Module)
    return not isinstance(value, opaque) and isinstance(getattr(value, "__dict__", None), dict)


class _Snapshot:
    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for module in modules:
            self._save(vars(module), depth=3)

    def _save(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if type(value) is torch.Tensor and not value.is_meta and value.layout == torch.strided:
                self._tensors.setdefault(id(value), (value, value.detach().clone()))  # buffers and state
        elif isinstance(value, _CONTAINERS):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            for part in (value.values() if isinstance(value, dict) else value) if depth else ():
                self._save(part, depth - 1)
        elif depth == 2 and _is_plain_object(value) and type(value).__module__ != "logging":
            self._save(vars(value), 1)

    def restore(self) -> None:
        for container, saved in self._containers:
            parts, before = (container.values(), saved.values()) if isinstance(saved, dict) else (container, saved)
            if len(container) != len(saved) or any(a is not b for a, b in zip(parts, before, strict=True)):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(saved)
        for tensor, saved in self._tensors.values():
            if tensor.shape != saved.shape or not torch.equal(tensor, saved):
                tensor.data = saved.clone() if tensor.shape != saved.shape else tensor.data.copy_(saved)


@contextlib.contextmanager
def preserved(model: Any) -> Iterator[Callable[[], None]]:
    """Puts the model in eval mode, and all back afterwards. Yields a function that undoes one run."""
    modules = modules_of(model)
    snapshot = _Snapshot(modules)

    def reset() -> None:
        snapshot.restore()
        for module in modules:
            module.training = False  # not `eval()`, which some modules override to change their weights

    try:
        reset()
        yield reset
    finally:
        snapshot.restore()
