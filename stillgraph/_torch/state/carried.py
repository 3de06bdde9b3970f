"""Finds the state that one call of a model leaves for the next. A file starts each call from the same state."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stillgraph._torch.private import untraced
from stillgraph._torch.state import parts
from stillgraph._torch.state.heap import Heap

_DEPTH = 6


def are_equal(a: Any, b: Any, depth: int = _DEPTH) -> bool:
    """By value. Anchors that each call makes anew are no change."""
    if parts.is_same(a, b):
        return True
    if type(a) is not type(b) or parts.is_value(a) or not depth:
        return False
    if isinstance(a, (torch.Tensor, np.ndarray)):
        if isinstance(a, torch.Tensor):
            if is_stand_in(a) or any(x.layout != torch.strided or x.is_meta for x in (a, b)):
                return False
            b = b.to(a.device)  # a first call moves torchvision's anchors to the GPU
        return bool(a.shape == b.shape and a.dtype == b.dtype and ((a == b) | ((a != a) & (b != b))).all())
    first, second = parts.parts_of(a), parts.parts_of(b)
    if first is None or second is None or len(first) != len(second):
        return False
    return all(are_equal(x, y, depth - 1) for x, y in zip(first, second, strict=True))


def is_stand_in(value: Any) -> bool:
    return type(type(value)).__module__.startswith("stillgraph.")


def holds_stand_in(value: Any, depth: int = 3) -> bool:
    if isinstance(value, (list, tuple, dict)) and depth:
        return any(holds_stand_in(part, depth - 1) for part in (value.values() if isinstance(value, dict) else value))
    return is_stand_in(value)


def changes(heap: Heap) -> dict[str, Any]:
    """By path, what the runs since the last `restore` have left there."""
    with untraced():
        return {path: new for path, old, new in heap.differences() if not are_equal(old, new)}


def variable_of(path: str) -> str:
    """`history` of `self.tracker.history[3]`."""
    return re.sub(r"\[.*?\]", "", path).rstrip(".").rpartition(".")[2]


def warning(paths: Iterable[str]) -> str:
    names = list(dict.fromkeys(path.rstrip(".") for path in paths))
    shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return (
        f"the model changes {shown}, which its next call reads. The file starts every call from the state at "
        "export, so it equals only the model's first call. To carry that state, export with stateful=True (--stateful)"
    )
