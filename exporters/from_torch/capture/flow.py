"""How a function's bytecode can go on from where it stands: its next steps, stack depths and live variables."""

from __future__ import annotations

import bisect
import dataclasses
import dis
import functools
import sys
from dataclasses import dataclass
from types import CodeType

_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}
_NO_NEXT |= {"JUMP_BACKWARD_NO_INTERRUPT"}
_SEES_ALL_VARIABLES = {"locals", "vars", "eval", "exec", "dir"}
_PRECALL = "PRECALL" in dis.opmap  # Python 3.11 splits a call in two steps, and counts its effect in halves
_STEERING = ("POP_JUMP_", "JUMP_", "POP_TOP", "NOP", "NOT_TAKEN", "PRECALL")
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}


def effect(step: dis.Instruction, jump: bool = False) -> int:
    if step.opname == "RETURN_GENERATOR":
        return 1
    if _PRECALL and step.opname in ("PRECALL", "CALL"):
        return -step.argval - 1 if step.opname == "CALL" else 0
    return dis.stack_effect(step.opcode, step.arg, jump=jump)


def variables_of(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one step may name two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


class Mark:
    """A constant that rewritten code tests at a stop (`resuming/`). That test is no step of the function."""

    ends_steps = False  # nor is anything after it


class Flow:
    """A place is an index into `steps`."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.steps = code, list[dis.Instruction]()
        self._prefixes: dict[int, int] = {}  # the place that each offset leads up to, if it is no step's
        self._in_stops: set[int] = set()
        is_in_stop = False
        for step in dis.get_instructions(code):
            if isinstance(step.argval, Mark) and step.argval.ends_steps:
                break
            if is_in_stop := is_in_stop or isinstance(step.argval, Mark):
                self._in_stops.add(step.offset)
            if is_in_stop or step.opname == "EXTENDED_ARG":
                self._prefixes[step.offset] = len(self.steps)
            else:
                self.steps.append(step)
            is_in_stop &= not step.opname.startswith("POP_JUMP_")
        self._offsets = [step.offset for step in self.steps]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._live: dict[int, frozenset[str]] = {}
        self._live_before: dict[int, frozenset[str]] = {}

    def place_at(self, offset: int) -> int:
        """A running frame may stand inside an instruction's cache, or in the first half of a call."""
        place = self._prefixes.get(offset, bisect.bisect(self._offsets, offset) - 1)
        return place + 1 if self.steps[place].opname == "PRECALL" else place

    def is_stop(self, offset: int) -> bool:
        return offset in self._in_stops

    def _exactly_at(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def following(self, place: int) -> list[tuple[int, bool]]:
        """The next places, each with whether a jump leads there."""
        step = self.steps[place]
        found = [(self._exactly_at(step.argval), True)] if step.opcode in dis.hasjrel else []
        if step.opname not in _NO_NEXT and place + 1 < len(self.steps):
            found.append((place + 1, False))
        return found

    def is_in_loop(self, place: int) -> bool:
        return any(head <= place for later in range(place, self.handlers_begin) for head, _ in self.following(later))

    def handlers(self, place: int) -> list[tuple[int, int]]:
        """Where an exception leads from here, with the depth of the stack there."""
        offset = self.steps[place].offset
        covering = (entry for entry in self._handlers if entry.start <= offset < entry.end)
        return [(self._exactly_at(entry.target), entry.depth + entry.lasti + 1) for entry in covering]

    def handler_base(self, place: int) -> int:
        """How much of the stack an exception leaves here."""
        offset = self.steps[place].offset
        return max((entry.depth for entry in self._handlers if entry.start <= offset < entry.end), default=0)

    @property
    def handlers_begin(self) -> int:
        """From Python 3.12 on, handlers stand after all other steps, and jump back from there."""
        starts = [self._exactly_at(entry.target) for entry in self._handlers if sys.version_info >= (3, 12)]
        return min(starts, default=len(self.steps))

    @functools.cached_property
    def depths(self) -> dict[int, int]:
        """The stack's depth before each step. Empty if the steps do not add up, so that nothing rests on them."""
        depths: dict[int, int] = {}
        todo = [(0, 0)]
        while todo:
            place, depth = todo.pop()
            if depths.get(place, depth) != depth or not 0 <= depth <= self.code.co_stacksize:
                return {}
            if place not in depths:
                depths[place] = depth
                todo += [(after, depth + effect(self.steps[place], jump)) for after, jump in self.following(place)]
                todo += self.handlers(place)
        return depths

    def is_callee(self, place: int) -> bool:
        """Whether the global that this step loads is called as it is, unlike `int` in `{int: f}[kind](x)`."""
        if not (self.steps[place].arg or 0) & 1 or self.steps[place + 1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return False
        if place not in self.depths:
            return True
        loaded, at = self.depths[place] + 2, place + 1
        while True:  # past the arguments, which leave the stack deeper but for their own tests
            step, (after, jumps) = self.steps[at], self.following(at)[-1]
            depth = self.depths[at] + effect(step, jumps)
            if depth < loaded or (depth == loaded and not step.opname.startswith(_STEERING)):
                return step.opname in CALLS and depth < loaded
            at = max(after, at + 1) if at + 1 in self.depths else after

    def live_after(self, place: int) -> frozenset[str]:
        """The variables that the code may read before it assigns them. Cells are always live."""
        if place not in self._live:
            self._live[place] = self._live_from([after for after, _ in (*self.following(place), *self.handlers(place))])
        return self._live[place]

    def live_at(self, place: int) -> frozenset[str]:
        """Likewise, before that step is made."""
        if place not in self._live_before:
            self._live_before[place] = self._live_from([place])
        return self._live_before[place]

    def _live_from(self, starts: list[int]) -> frozenset[str]:
        sees_all = not _SEES_ALL_VARIABLES.isdisjoint(self.code.co_names)
        plain = (name for name in self.code.co_varnames if sees_all or self._is_read(name, starts))
        return frozenset((*plain, *self.code.co_cellvars, *self.code.co_freevars))

    def _is_read(self, name: str, starts: list[int]) -> bool:
        todo, seen = list(starts), set()
        while todo:
            step = self.steps[place := todo.pop()]
            if "FAST" in step.opname and name in variables_of(step):
                is_stored_first = step.opname.startswith("STORE") and variables_of(step)[0] == name
                if not is_stored_first and step.opname != "STORE_FAST_STORE_FAST":
                    return True
            elif place not in seen:
                seen.add(place)
                todo += [after for after, _ in (*self.following(place), *self.handlers(place))]
        return False

    def is_assigned(self, name: str) -> bool:
        return any(step.opname.startswith("STORE_FAST") and name in variables_of(step) for step in self.steps)


@functools.lru_cache(maxsize=4096)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@dataclass(frozen=True)
class WhileLoop:
    number: int  # of its line
    first: int  # the places of its steps
    body: int  # passed once in each turn
    last: int


@functools.lru_cache(maxsize=4096)
def while_loops(code: CodeType) -> list[WhileLoop]:
    """Up to Python 3.13 the test stands before the body and again after it, and `continue` leads to the first."""
    flow, jumps = flow_of(code), dict[int, list[int]]()
    for place, step in enumerate(flow.steps[: flow.handlers_begin]):
        if "BACKWARD" in step.opname and step.opname != "JUMP_BACKWARD_NO_INTERRUPT":
            head = flow.place_at(step.argval)
            if flow.steps[head].opname not in ("FOR_ITER", "GET_ANEXT"):
                jumps.setdefault(head, []).append(place)
    found: list[WhileLoop] = []
    for head, sources in sorted(jumps.items()):
        before = [head - 1] if _follows_while_true(flow, head) else []
        positions = (flow.steps[place].positions for place in (*before, head, *sources))
        number = min((at.lineno for at in positions if at and at.lineno), default=code.co_firstlineno)
        if found and head <= found[-1].last < sources[-1]:
            continued = found.pop()
            found.append(WhileLoop(min(number, continued.number), continued.first, head, sources[-1]))
        else:
            found.append(WhileLoop(number, head, head, sources[-1]))
    return [_past_the_test(flow, loop) for loop in found] if sys.version_info >= (3, 14) else found


def _follows_while_true(flow: Flow, head: int) -> bool:
    """An idle step is all that is left of that line, or of a `try`. From Python 3.14 on, it is inside the loop."""
    is_try = flow.handlers(head - 1) != flow.handlers(head)
    return flow.steps[head - 1].opname == "NOP" and not is_try and sys.version_info < (3, 14)


def _past_the_test(flow: Flow, loop: WhileLoop) -> WhileLoop:
    """Its head is the test, which is passed once more than the body."""
    body = loop.body
    for place in range(loop.first, loop.last):
        step = flow.steps[place]
        if step.positions and step.positions.lineno != loop.number:
            return dataclasses.replace(loop, body=place if body != loop.body else body)
        if step.opname.startswith("POP_JUMP_"):
            body = place + 1
    return loop
