"""The modules of a model, and their eval mode."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch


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


@contextlib.contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    """Not by `eval()`, which some modules override to change their weights."""
    modes = {module: module.training for module in modules_of(model)}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
