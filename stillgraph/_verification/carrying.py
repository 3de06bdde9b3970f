"""Tells by experiment whether a model's next call depends on this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from stillgraph._torch.state import carried
from stillgraph._torch.state.heap import Heap
from stillgraph._torch.trees import Call

Run = Callable[[Call], Any]


class CarriedState:
    """Of one model. A cache, or a value that each call writes before it reads it, does not count."""

    def __init__(self) -> None:
        self.examined: set[str] = set()
        self.paths: dict[str, None] = {}

    def examine(self, heap: Heap, run: Run, call: Call, result: Any) -> None:
        """`heap` is as `run(call)` has left it."""
        first = carried.changes(heap)
        is_new = not self.examined.issuperset(first)
        self.examined.update(path for path, _, _ in heap.differences())
        if not is_new:
            return
        read = [path for path in first if carried.variable_of(path) in heap.read]
        is_steady = _gives(run, call, result)
        second = carried.changes(heap)
        self.paths.update({path: None for path in read if not carried.are_equal(first[path], second.get(path))})
        for other in _other_inputs(call):
            heap.restore()
            is_steady = is_steady and (not _runs(run, other) or _gives(run, call, result))
        if not is_steady:
            self.paths.update(dict.fromkeys(read or first))

    def add_from_capture(self, changed: Mapping[str, bool]) -> None:
        """What only other paths change could not be examined, and so counts."""
        self.paths.update({path: None for path, is_plain in changed.items() if is_plain or path not in self.examined})

    @property
    def warnings(self) -> list[str]:
        return [carried.warning(self.paths)] if self.paths else []


def _runs(run: Run, call: Call) -> bool:
    try:
        run(call)
    except Exception:
        return False
    return True


def _gives(run: Run, call: Call, result: Any) -> bool:
    try:
        return carried.are_equal(run(call), result)
    except Exception:
        return False


def _other_inputs(call: Call) -> Iterator[Call]:
    """Larger and smaller ones, which move a running maximum and a running minimum."""
    for factor in (2, -2):
        yield call.replaced([_changed(tensor, factor) for tensor in call.tensors])


def _changed(tensor: torch.Tensor, factor: int) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor * factor + factor
    if tensor.dtype == torch.bool:
        return ~tensor
    return tensor // 2 if factor < 0 else tensor.flatten().roll(1).view(tensor.shape)
