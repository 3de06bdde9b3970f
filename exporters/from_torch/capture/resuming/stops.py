"""Gives a function stops, at each of which its frame can jump to any other.

A stop is a truth test of a constant. Where that is true, the frame runs on into a tail behind its own code, which
takes values off its stack, puts others on, and jumps back.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from bytecode import Instr, Label
from bytecode.instr import InstrLocation

from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.capture.editing import edited, spelled_out
from stillgraph.exporters.from_torch.capture.entries import entry
from stillgraph.exporters.from_torch.capture.exits import Onward, side_of_test
from stillgraph.exporters.from_torch.capture.flow import Flow, Mark, flow_of, while_loops

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_FORWARD = "FORWARD_" if sys.version_info < (3, 12) else ""

Position = tuple[float, int]
"""The earliest goes on first, so that no side runs past the place where another may join it."""


@dataclass(frozen=True)
class Jump:
    place: int
    stack: list[Any]
    kept: int  # how much of the stack is there already


@dataclass(eq=False)
class Stop(Mark):
    place: int
    onward: Onward  # all steps that return are one place
    position: Position
    ends_turn: bool = True  # or the call

    @entry
    def __bool__(self) -> bool:
        run = tracing.active()
        is_own_entry = run and run.entries.current and run.entries.current.frame is sys._getframe(1)
        return bool(run and is_own_entry and run.resumer.at_stop(self))


@dataclass(eq=False)
class _Cue(Mark):
    """What the tail asks about the jump."""

    read: Callable[[Jump], Any]
    ends_steps = True

    def __neg__(self) -> Any:
        jump = tracing.required().resumer.jump
        assert jump
        return self.read(jump)

    def __bool__(self) -> bool:
        return bool(-self)


def stops_of(code: CodeType) -> dict[int, Stop]:
    """By their places."""
    return {const.place: const for const in code.co_consts if type(const) is Stop}


def can_have_stops(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _ASYNC and flow_of(code).depths)


def _planned(flow: Flow) -> dict[int, Stop]:
    """Where a test leads, where ways come together, where a turn of a `for` begins, and before each return."""
    edges = [(place, after) for place in sorted(flow.depths) for after, _ in flow.following(place)]
    ends = {head: place for place, head in edges if head <= place}
    sides = (side_of_test(flow.code, place, truth) for place in flow.depths for truth in (False, True))
    places = {side.place for side in sides if side}
    places |= {place for place, ways in Counter(after for _, after in edges).items() if ways > 1}
    places |= {place + 1 for place in flow.depths if flow.steps[place].opname == "FOR_ITER"}
    stops = {at: Stop(at, Onward(at), (ends[at] + 0.5 if at in ends else at, at), at in ends) for at in places}
    whiles = tuple(loop.number for loop in while_loops(flow.code))
    first_returns: dict[tuple[str, int | None], int] = {}
    for place in sorted(flow.depths):
        if (step := flow.steps[place]).opname in _RETURNS:
            first = first_returns.setdefault((step.opname, step.arg), place)
            stops[place] = Stop(place, Onward(first, whiles=whiles), (len(flow.steps), first))
    return stops


def _jump_if(truth: bool, mark: Mark, target: Label) -> list[tuple[Any, ...]]:
    to_bool = [("TO_BOOL",)] if sys.version_info >= (3, 13) else []
    return [("LOAD_CONST", mark), *to_bool, (f"POP_JUMP_{_FORWARD}IF_{str(truth).upper()}", target)]


def _tail(depths: dict[int, int], labels: dict[int, Label], downs: list[Label]) -> Iterator[Any]:
    """Down the stack as far as it differs, then up to the depth of the stop."""
    ups = [Label() for _ in downs]
    for depth in reversed(range(len(downs))):
        yield from (downs[depth], *_jump_if(True, _Cue(lambda jump, d=depth: jump.kept == d), ups[depth]))  # type: ignore[misc]
        if depth:
            yield ("POP_TOP",)
    for depth, up in enumerate(ups):
        yield up
        for place in (place for place in labels if depths[place] == depth):
            is_target = _Cue(lambda jump, place=place: jump.place == place)  # type: ignore[misc]
            yield from (*_jump_if(False, is_target, other := Label()), ("JUMP_BACKWARD", labels[place]), other)
        yield from (("LOAD_CONST", _Cue(lambda jump, d=depth: jump.stack[d])), ("UNARY_NEGATIVE",))  # type: ignore[misc]
    yield ("RETURN_VALUE",)  # never reached


def with_stops(code: CodeType) -> CodeType:
    flow = flow_of(code)
    stops = _planned(flow)
    labels = {place: Label() for place in sorted(stops)}
    downs = [Label() for _ in range(max(flow.depths[place] for place in stops) + 1)]

    def edit(place: int, step: Instr) -> list[Any]:
        if place not in stops:
            return [step]
        return [labels[place], *_jump_if(True, stops[place], downs[flow.depths[place]]), step]

    listing = edited(code, edit, keeps_depths=True)
    at = InstrLocation(code.co_firstlineno, code.co_firstlineno, None, None)
    listing.extend(spelled_out(_tail(flow.depths, labels, downs), at))
    return listing.to_code(stacksize=code.co_stacksize + 1, compute_exception_stack_depths=False)
