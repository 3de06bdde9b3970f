"""Edits a function's bytecode, step by step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from bytecode import Bytecode, Instr
from bytecode.instr import InstrLocation


def edited(code: CodeType, edit: Callable[[int, Instr], Iterable[Any]], keeps_depths: bool = False) -> Bytecode:
    """`edit` gets each step with its place, and gives steps, labels, and tuples that are short for steps."""
    listing, places = Bytecode.from_code(code, conserve_exception_block_stackdepth=keeps_depths), itertools.count()
    items: list[Any] = []
    for item in listing:
        if isinstance(item, Instr):
            item.location = _encodable(item.location)
            items += spelled_out(edit(next(places), item), item.location)
        else:
            items.append(item)
    listing[:] = items
    return listing


def spelled_out(parts: Iterable[Any], at: InstrLocation | None) -> list[Any]:
    return [Instr(*part, location=at) if type(part) is tuple else part for part in parts]


def _encodable(at: InstrLocation | None) -> InstrLocation | None:
    """`bytecode` writes a column from 128 on as a byte that starts an entry. CPython then writes past a buffer."""
    is_too_wide = at is not None and max(at.col_offset or 0, at.end_col_offset or 0) >= 128
    return InstrLocation(at.lineno, at.lineno, None, None) if at and is_too_wide else at
