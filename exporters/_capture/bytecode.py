"""What the rest of a running function can depend on, read from its bytecode.

Python shows a frame's variables, but not its stack: the half-built list of a comprehension, or the left
side of `f(x) + g(x)`. So we find which variables, and which of the frame's earlier branches, fed it.
"""

from __future__ import annotations

import dis
import functools
import inspect
from dataclasses import dataclass
from types import CodeType

Slot = frozenset[int]  # the offsets of the instructions that made a value on the stack

_ANY_BRANCH = -1
_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}
_MAKES_NO_VALUE = (
    *(
        "STORE_",
        "POP_",
        "JUMP",
        "DELETE_",
        "NOP",
        "NOT_TAKEN",
        "RESUME",
        "EXTENDED_ARG",
        "KW_NAMES",
        "END_FOR",
    ),
    *("LIST_APPEND", "SET_ADD", "MAP_ADD", "MAKE_CELL", "COPY_FREE_VARS", "FOR_ITER"),
)
_COLLECTORS = {"BUILD_LIST", "BUILD_SET", "BUILD_MAP"}
_CALLS_BACK = {"map", "filter", "reduce", "accumulate", "starmap", "sorted", "sort", "min", "max", "tree_map"}


@dataclass(frozen=True)
class Dependencies:
    names: tuple[str, ...]
    offsets: frozenset[int] | None  # of the frame's earlier branches that count; None if all do


class _Flow:
    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self._place_of = {step.offset: place for place, step in enumerate(self.steps)}
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.stacks: dict[int, tuple[Slot, ...]] = {}
        self._fill_stacks()

    def place_at(self, offset: int) -> int:
        return max(place for at, place in self._place_of.items() if at <= offset)

    def _following(self, place: int) -> list[tuple[int, bool]]:
        """The next instructions, each with whether it is reached by a jump."""
        step = self.steps[place]
        falls_through = step.opname not in _NO_NEXT and place + 1 < len(self.steps)
        jumps = [(self._place_of[step.argval], True)] if step.opcode in dis.hasjrel else []
        return jumps + [(place + 1, False)] * falls_through

    def after(self, place: int, jump: bool) -> tuple[Slot, ...]:
        step, stack = self.steps[place], self.stacks[place]
        effect, own = dis.stack_effect(step.opcode, step.arg, jump=jump), frozenset([step.offset])
        if step.opname in _COLLECTORS and not step.arg:
            own |= {_ANY_BRANCH}  # a comprehension fills it as it goes
        if step.opname == "STORE_FAST_LOAD_FAST":  # two instructions in one, from Python 3.13 on
            return (*stack[:-1], own)
        if effect > 0:
            return (*stack, *[own] * effect)
        depth = max(len(stack) + effect, 0)
        if step.opname.startswith(_MAKES_NO_VALUE) or not depth:
            return stack[:depth]
        return (*stack[: depth - 1], own.union(*stack[depth - 1 :]))

    def _fill_stacks(self) -> None:
        todo: list[tuple[int, tuple[Slot, ...]]] = [(0, ())]
        while todo:
            place, stack = todo.pop()
            if (known := self.stacks.get(place)) is not None:  # as in `a if c else b`, a branch chose the value
                stack = tuple(a if a >= b else a | b | {_ANY_BRANCH} for a, b in zip(known, stack, strict=False))
            if stack != known:
                self.stacks[place] = stack
                todo += [(following, self.after(place, jump)) for following, jump in self._following(place)]

    def is_live(self, name: str, start: int) -> bool:
        """Whether the code from `start` on may read the variable before it assigns it."""
        todo, seen = [start], set()
        while todo:
            step = self.steps[place := todo.pop()]
            if "FAST" in step.opname and name in _names(step):
                is_stored_first = step.opname.startswith("STORE") and _names(step)[0] == name
                if "LOAD" in step.opname and not is_stored_first:
                    return True
            elif place not in seen:
                seen.add(place)
                todo += [following for following, _ in self._following(place)]
                todo += [self._place_of[h.target] for h in self._handlers if h.start <= step.offset < h.end]
        return False


def _names(step: dis.Instruction) -> tuple[object, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


@functools.lru_cache(maxsize=4096)
def dependencies(code: CodeType, offset: int) -> Dependencies:
    flow = _Flow(code)
    place, cells = flow.place_at(offset), (*code.co_cellvars, *code.co_freevars)
    if place not in flow.stacks:  # inside an exception handler
        return Dependencies((*code.co_varnames, *cells), None)
    step, stack = flow.steps[place], flow.after(place, jump=False)
    waiting = stack if step.opname.startswith(("POP_", "JUMP", "STORE_")) else stack[:-1]
    feeding, operands = frozenset().union(*waiting), frozenset().union(*stack[len(waiting) :])
    loaded = {name for s in flow.steps if s.offset in feeding and "LOAD_FAST" in s.opname for name in _names(s)}
    names = [name for name in code.co_varnames if name in loaded or flow.is_live(name, place)]
    # A generator's consumer, or `map`, collects results where we cannot see them.
    is_collected = code.co_flags & inspect.CO_GENERATOR or any(
        s.offset in operands and s.opname.startswith("LOAD") and isinstance(s.argval, str) and s.argval in _CALLS_BACK
        for s in flow.steps
    )
    if is_collected or _ANY_BRANCH in feeding:
        return Dependencies((*names, *cells), None)
    spans = zip(flow.steps, flow.steps[1:], strict=False)  # a frame may stand inside an instruction's cache
    return Dependencies(
        (*names, *cells),
        frozenset(at for a, b in spans if a.offset in feeding for at in range(a.offset, b.offset)),
    )
