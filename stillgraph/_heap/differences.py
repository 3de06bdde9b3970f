"""Compares what one call of a model leaves for the next with what was there before."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numpy as np
import torch

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._heap.parts import is_stand_in
from stillgraph._torch.private import untraced

_DEPTH = 6


def are_equal(old: Any, new: Any, is_unique: Callable[[Any], bool] = lambda value: False, depth: int = _DEPTH) -> bool:
    """By value, so that anchors which each call makes anew are no change. What `is_unique` equals only itself."""
    if parts.is_same(old, new):
        return True
    if type(old) is not type(new) or parts.is_value(old) or is_stand_in(new) or is_unique(new) or not depth:
        return False
    if isinstance(old, (torch.Tensor, np.ndarray)):
        if isinstance(old, torch.Tensor):
            if any(x.layout != torch.strided or x.is_meta for x in (old, new)):
                return False
            new = new.to(old.device)  # a first call moves torchvision's anchors to the GPU
        is_alike = old.shape == new.shape and old.dtype == new.dtype
        return bool(is_alike and ((old == new) | ((old != old) & (new != new))).all())
    first, second = parts.parts_of(old), parts.parts_of(new)
    if first is None or second is None or len(first) != len(second):
        return False
    if type(old) is FunctionType and old.__code__ is not new.__code__:
        return False
    return all(are_equal(x, y, is_unique, depth - 1) for x, y in zip(first, second, strict=True))


def holds_stand_in(value: Any, depth: int = 3) -> bool:
    if isinstance(value, (list, tuple, dict)) and depth:
        return any(holds_stand_in(part, depth - 1) for part in (value.values() if isinstance(value, dict) else value))
    return is_stand_in(value)


def changes(heap: Heap) -> dict[str, Any]:
    """By path, what the runs since the last `restore` have left there."""
    with untraced():
        return {path: new for path, old, new in heap.differences() if not are_equal(old, new)}


def listed(paths: Iterable[str]) -> str:
    names = list(dict.fromkeys(path.rstrip(".") for path in paths))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
