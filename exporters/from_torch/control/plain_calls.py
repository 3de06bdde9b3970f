"""Two places where Python would need a path for each value of a number: `n in table` and `torch.Tensor([n])`.

Once a number from the data gets there, that instruction is edited so that it takes the number as it is.
"""

from __future__ import annotations

import functools
import operator
from types import FrameType
from typing import Any

import torch

from stillgraph._heap.parts import is_stand_in
from stillgraph._python.editing import with_callee_filtered, with_operand_filtered
from stillgraph._python.frames import Frame
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.redirect import edit_running
from stillgraph.exporters.from_torch.control.restarts import Topic

_TABLES = (set, frozenset, dict, type({0: 0}.keys()))
_CONSTRUCTORS: dict[int, torch.dtype | None] = {id(torch.Tensor): None} | {
    id(kind := getattr(torch, f"{name}Tensor")): kind.dtype for name in ("Float", "Double", "Long", "Int", "Bool")
}


def avoid_plain_number(caller: FrameType) -> None:
    """For a number that is asked for its value, by an entry or by torch's C code. May start the capture again."""
    frame = Frame.of(entry.caller if (entry := entries.current()) else caller)
    if frame and frame.is_searching and _has_whole_keys(frame.operands()[1]) and is_stand_in(frame.operands()[0]):
        edit = functools.partial(with_operand_filtered, index=frame.index, function=_searchable)
        edit_running(frame.frame.f_code, edit, Topic.CODE, "so that `in` is one branch")
    if frame and frame.is_calling and id(frame.callee()) in _CONSTRUCTORS:
        edit = functools.partial(with_callee_filtered, call=frame.index, function=_constructing)
        edit_running(frame.frame.f_code, edit, Topic.CODE, "so that a tensor is made of numbers from the data")


def dtype_made_by(callee: Any) -> torch.dtype | None:
    """If it makes a tensor of a list of ints."""
    if callee is torch.as_tensor or callee is torch.tensor:
        return torch.int64
    return _CONSTRUCTORS[id(callee)] or torch.get_default_dtype() if id(callee) in _CONSTRUCTORS else None


def _has_whole_keys(table: Any) -> bool:
    return any(type(table) is kind for kind in _TABLES) and all(type(key) is int for key in table)


def _searchable(table: Any) -> Any:
    return _Keys(table) if _has_whole_keys(table) else table


class _Keys:
    """Ints among which another is looked for."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __contains__(self, value: Any) -> bool:
        if not issubclass(type(value), torch.SymInt):
            return value in self._table
        return bool(functools.reduce(operator.or_, [value == key for key in self._table], False))


def _constructing(callee: Any) -> Any:
    return functools.partial(_construct, callee) if id(callee) in _CONSTRUCTORS else callee


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtype = dtype_made_by(kind)
    if not kwargs and len(args) == 1 and is_stand_in(args[0]) and args[0].as_tensor() is not None:
        return torch.as_tensor(args[0], dtype=dtype)
    if not kwargs and len(args) == 1 and type(args[0]) is not torch.Size and isinstance(args[0], (list, tuple)):
        return torch.tensor(args[0], dtype=dtype)
    if not kwargs and args and all(isinstance(size, (int, torch.SymInt, torch.Size)) for size in args):
        return torch.empty(*args, dtype=dtype)
    return kind(*args, **kwargs)
