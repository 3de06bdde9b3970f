"""Gives a function stops, at each of which its frame can jump to any other.

A stop is a truth test of a constant. Where that is true, the frame runs on into a tail behind its own code, which
takes values off its stack, puts others on, and jumps back.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from bytecode import Instr, Label
from bytecode.instr import InstrLocation

from stillgraph._python.editing import edited, spelled_out
from stillgraph._python.exits import Continuation, side_of_test
from stillgraph._python.flow import Flow, Mark, flow_of, while_loops
from stillgraph._python.frames import EMPTY, Frame
from stillgraph._python.versions import PYTHON

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")

Position = tuple[float, int]
"""The earliest goes on first, so that no side runs past the index where another may join it."""


@dataclass(frozen=True)
class Jump:
    """Where a frame is to go on, and with which stack."""

    index: int
    stack: list[Any]
    kept: int  # how much of the stack is there already


@dataclass(eq=False)
class Stop(Mark):
    """The constant that a frame tests at a stop. A subclass gives the answer: true makes the frame jump."""

    index: int
    continuation: Continuation  # all instructions that return are one index
    position: Position
    ends_turn: bool = True  # or the call

    def next_jump(self) -> Jump:
        raise NotImplementedError


@dataclass(eq=False)
class _Cue(Mark):
    """What the tail asks about the jump."""

    stop: Stop
    read: Callable[[Jump], Any]
    ends_code = True

    def __neg__(self) -> Any:
        return self.read(self.stop.next_jump())

    def __bool__(self) -> bool:
        return bool(-self)


def stops_of(code: CodeType) -> dict[int, Stop]:
    """By their indices."""
    return {const.index: const for const in code.co_consts if isinstance(const, Stop)}


def can_have_stops(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _ASYNC and flow_of(code).depths)


def jump_from(frame: Frame, target: Stop, stack: list[Any]) -> Jump | None:
    """None where the frame would leave or enter a handler's block, or the tail cannot build that stack."""
    flow, now = flow_of(frame.frame.f_code), frame.waiting()
    pairs = enumerate(zip(now, stack, strict=False))
    kept = next((depth for depth, (a, b) in pairs if a is not b), min(len(now), len(stack)))
    # A handler's part of the stack holds what a `with` or an `except` has yet to undo.
    is_in_block = flow.handlers(frame.index) == flow.handlers(target.index) and kept >= flow.handler_base(frame.index)
    may_be_tagged = PYTHON.iterator_slots > 1 and int in map(type, stack[kept:])
    is_plain = not may_be_tagged and not any(x is EMPTY for x in (*now[kept:], *stack[kept:]))
    return Jump(target.index, stack, kept) if is_in_block and is_plain else None


def _planned(flow: Flow, kind: type[Stop]) -> dict[int, Stop]:
    """Where a test leads, where ways come together, where a turn of a `for` begins, and before each return."""
    edges = [(index, after) for index in sorted(flow.depths) for after, _ in flow.following(index)]
    ends = {head: index for index, head in edges if head <= index}
    sides = (side_of_test(flow.code, index, truth) for index in flow.depths for truth in (False, True))
    indices = {side.index for side in sides if side}
    indices |= {index for index, ways in Counter(after for _, after in edges).items() if ways > 1}
    indices |= {index + 1 for index in flow.depths if flow.instructions[index].opname == "FOR_ITER"}
    stops = {at: kind(at, Continuation(at), (ends[at] + 0.5 if at in ends else at, at), at in ends) for at in indices}
    whiles = tuple(loop.number for loop in while_loops(flow.code))
    first_returns: dict[tuple[str, int | None], int] = {}
    for index in sorted(flow.depths):
        if (instruction := flow.instructions[index]).opname in _RETURNS:
            first = first_returns.setdefault((instruction.opname, instruction.arg), index)
            stops[index] = kind(index, Continuation(first, whiles=whiles), (len(flow.instructions), first))
    return stops


def _jump_if(truth: bool, mark: Mark, target: Label) -> list[tuple[Any, ...]]:
    to_bool = [("TO_BOOL",)] if PYTHON.has_to_bool else []
    return [("LOAD_CONST", mark), *to_bool, (f"{PYTHON.jump_if}{str(truth).upper()}", target)]


def _tail(depths: dict[int, int], labels: dict[int, Label], downs: list[Label], stop: Stop) -> Iterator[Any]:
    """Down the stack as far as it differs, then up to the depth of the stop."""
    ups = [Label() for _ in downs]
    for depth in reversed(range(len(downs))):
        yield from (downs[depth], *_jump_if(True, _Cue(stop, lambda jump, d=depth: jump.kept == d), ups[depth]))  # type: ignore[misc]
        if depth:
            yield ("POP_TOP",)
    for depth, up in enumerate(ups):
        yield up
        for index in (index for index in labels if depths[index] == depth):
            is_target = _Cue(stop, lambda jump, index=index: jump.index == index)  # type: ignore[misc]
            yield from (*_jump_if(False, is_target, other := Label()), ("JUMP_BACKWARD", labels[index]), other)
        yield from (("LOAD_CONST", _Cue(stop, lambda jump, d=depth: jump.stack[d])), ("UNARY_NEGATIVE",))  # type: ignore[misc]
    yield ("RETURN_VALUE",)  # never reached


def with_stops(code: CodeType, kind: type[Stop]) -> CodeType:
    flow = flow_of(code)
    stops = _planned(flow, kind)
    labels = {index: Label() for index in sorted(stops)}
    downs = [Label() for _ in range(max(flow.depths[index] for index in stops) + 1)]

    def edit(index: int, instruction: Instr) -> list[Any]:
        if index not in stops:
            return [instruction]
        return [labels[index], *_jump_if(True, stops[index], downs[flow.depths[index]]), instruction]

    listing = edited(code, edit, keeps_depths=True)
    at = InstrLocation(code.co_firstlineno, code.co_firstlineno, None, None)
    listing.extend(spelled_out(_tail(flow.depths, labels, downs, stops[min(stops)]), at))
    return listing.to_code(stacksize=code.co_stacksize + 1, compute_exception_stack_depths=False)
