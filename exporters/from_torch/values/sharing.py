"""Memory that a tensor shares with a NumPy array, through which it can be written and read unseen."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from stillgraph._heap import parts
from stillgraph._heap.heap import Heap
from stillgraph._python.frames import Frame
from stillgraph._python.origins import is_our_class, outward, owner


def is_shared_with_numpy(tensor: torch.Tensor) -> bool:
    """Whether it may be: `from_numpy` and `numpy` both leave a storage that cannot be resized."""
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def overlaps(tensor: torch.Tensor, arrays: Iterable[np.ndarray[Any, Any]]) -> bool:
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    spans = ((array.ctypes.data, array.ctypes.data + array.nbytes) for array in map(root_of, arrays))
    return any(low < start + storage.nbytes() and start < high for low, high in spans)


def root_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def arrays_in_reach(heap: Heap) -> list[np.ndarray[Any, Any]]:
    found, seen = list(heap.arrays), {}
    todo: list[Any] = [part for record in heap.changed() for part in record.change() or ()]
    for running in outward(sys._getframe(1)):
        if owner(running.f_code.co_filename) != "ours":
            frame = Frame.of(running)
            todo += [*running.f_locals.values(), *(frame.waiting() if frame else ())]
    while todo:
        value = todo.pop()
        if id(value) in seen or value in heap or parts.is_value(value) or issubclass(type(value), (type, ModuleType)):
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            found.append(value)
        elif not is_our_class(type(value)):
            todo += parts.parts_of(value) or ()
    return found
