"""Makes the list that a comprehension builds replaceable, so that paths can join between its items.

It lives on the operand stack, where `LIST_APPEND` needs a real list. So it is put in a box, a list of one entry,
which takes a stand-in as any container does.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType
from typing import Any

from stillgraph._python.flow import Flow, flow_of
from stillgraph._python.versions import PYTHON

_LONGEST_OPENING = 3  # instructions between `BUILD_LIST` and `FOR_ITER`


@dataclass(frozen=True)
class Comprehension:
    """A list comprehension, by the indices of its instructions."""

    start: int  # makes the empty list
    append: int
    end: int  # the first that takes the whole list


def branching_comprehensions(code: CodeType) -> list[Comprehension]:
    flow = flow_of(code)
    appends = [
        at
        for at, instruction in enumerate(flow.instructions)
        if instruction.opname == "LIST_APPEND" and instruction.argval > 1
    ]
    return [found for at in appends if at in flow.depths and (found := _around(flow, at))]


def _around(flow: Flow, append: int) -> Comprehension | None:
    instructions, depths = flow.instructions, flow.depths
    with_list = depths[append] - instructions[append].argval  # the depth at which the list is on top
    loops = (
        at
        for at in reversed(range(append))
        if instructions[at].opname == "FOR_ITER" and depths.get(at) == with_list + PYTHON.iterator_slots
    )
    if (loop := next(loops, None)) is None:
        return None
    opening = reversed(range(max(loop - _LONGEST_OPENING, 0), loop))
    start = next((at for at in opening if (instructions[at].opname, instructions[at].arg) == ("BUILD_LIST", 0)), None)
    left = flow.index_at(instructions[loop].argval)
    end = next((at for at in range(left, len(instructions)) if depths.get(at) == with_list), None)
    inside = instructions[loop:left]
    is_plain = not any(instruction.opname in ("GET_ANEXT", "YIELD_VALUE") for instruction in inside)
    has_branch = any(instruction.opname.startswith(("POP_JUMP_", "JUMP_IF_")) for instruction in inside)
    return Comprehension(start, append, end) if start is not None and end and is_plain and has_branch else None


def append_to_box(pair: tuple[Any, list[Any]]) -> None:
    item, box = pair
    box[0].append(item)


def unboxed(box: list[Any]) -> Any:
    return box[0]
