"""The control flow of a function's bytecode: successors, stack depths, live variables and `while` loops."""

from __future__ import annotations

import bisect
import dataclasses
import dis
import functools
from dataclasses import dataclass
from types import CodeType, FrameType

from stillgraph._python.versions import PYTHON

_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}
_NO_NEXT |= {"JUMP_BACKWARD_NO_INTERRUPT"}
_SEES_ALL_VARIABLES = {"locals", "vars", "eval", "exec", "dir"}
_STEERING = ("POP_JUMP_", "JUMP_", "POP_TOP", "NOP", "NOT_TAKEN", "PRECALL")
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
# The operators and subscripts, with their numbers of operands.
OPERANDS = {"BINARY_OP": 2, "COMPARE_OP": 2, "CONTAINS_OP": 2, "BINARY_SUBSCR": 2}
OPERANDS |= {"BINARY_SLICE": 3, "STORE_SUBSCR": 3, "STORE_SLICE": 4}


def effect(instruction: dis.Instruction, jump: bool = False) -> int:
    if instruction.opname == "RETURN_GENERATOR":
        return 1
    if PYTHON.has_precall and instruction.opname in ("PRECALL", "CALL"):
        return -instruction.argval - 1 if instruction.opname == "CALL" else 0
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def variables_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


class Mark:
    """A constant that rewritten code tests at a stop (`jumps.py`). That test is no instruction of the function."""

    ends_code = False  # nor is anything after it


class Flow:
    """The control-flow graph of one code object. An instruction is known by its index in `instructions`."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.instructions = code, list[dis.Instruction]()
        self._prefixes: dict[int, int] = {}  # the index that each offset leads up to, if it is no instruction's
        self._in_stops: set[int] = set()
        is_in_stop = False
        for instruction in dis.get_instructions(code):
            if isinstance(instruction.argval, Mark) and instruction.argval.ends_code:
                break
            if is_in_stop := is_in_stop or isinstance(instruction.argval, Mark):
                self._in_stops.add(instruction.offset)
            if is_in_stop or instruction.opname == "EXTENDED_ARG":
                self._prefixes[instruction.offset] = len(self.instructions)
            else:
                self.instructions.append(instruction)
            is_in_stop &= not instruction.opname.startswith("POP_JUMP_")
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._live: dict[int, frozenset[str]] = {}
        self._live_before: dict[int, frozenset[str]] = {}

    def index_at(self, offset: int) -> int:
        """A running frame may stand inside an instruction's cache, or in the first half of a call."""
        index = self._prefixes.get(offset, bisect.bisect(self._offsets, offset) - 1)
        return index + 1 if self.instructions[index].opname == "PRECALL" else index

    def is_stop(self, offset: int) -> bool:
        return offset in self._in_stops

    def _exactly_at(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def following(self, index: int) -> list[tuple[int, bool]]:
        """The next indices, each with whether a jump leads there."""
        instruction = self.instructions[index]
        found = [(self._exactly_at(instruction.argval), True)] if instruction.opcode in dis.hasjrel else []
        if instruction.opname not in _NO_NEXT and index + 1 < len(self.instructions):
            found.append((index + 1, False))
        return found

    def is_in_loop(self, index: int) -> bool:
        return any(head <= index for later in range(index, self.handlers_begin) for head, _ in self.following(later))

    def handlers(self, index: int) -> list[tuple[int, int]]:
        """Where an exception leads from here, with the depth of the stack there."""
        offset = self.instructions[index].offset
        covering = (entry for entry in self._handlers if entry.start <= offset < entry.end)
        return [(self._exactly_at(entry.target), entry.depth + entry.lasti + 1) for entry in covering]

    def handler_base(self, index: int) -> int:
        """How much of the stack an exception leaves here."""
        offset = self.instructions[index].offset
        return max((entry.depth for entry in self._handlers if entry.start <= offset < entry.end), default=0)

    @property
    def handlers_begin(self) -> int:
        starts = [self._exactly_at(entry.target) for entry in self._handlers if PYTHON.handlers_come_last]
        return min(starts, default=len(self.instructions))

    @functools.cached_property
    def depths(self) -> dict[int, int]:
        """The stack's depth before each instruction. Empty if those do not add up, so that nothing rests on them."""
        depths: dict[int, int] = {}
        todo = [(0, 0)]
        while todo:
            index, depth = todo.pop()
            if depths.get(index, depth) != depth or not 0 <= depth <= self.code.co_stacksize:
                return {}
            if index not in depths:
                depths[index] = depth
                todo += [
                    (after, depth + effect(self.instructions[index], jump)) for after, jump in self.following(index)
                ]
                todo += self.handlers(index)
        return depths

    def is_callee(self, index: int) -> bool:
        """Whether the global that this instruction loads is called as it is, unlike `int` in `{int: f}[kind](x)`."""
        if not (self.instructions[index].arg or 0) & 1 or self.instructions[index + 1].opname in (
            "LOAD_ATTR",
            "LOAD_METHOD",
        ):
            return False
        if index not in self.depths:
            return True
        loaded, at = self.depths[index] + 2, index + 1
        while True:  # past the arguments, which leave the stack deeper but for their own tests
            instruction, (after, jumps) = self.instructions[at], self.following(at)[-1]
            depth = self.depths[at] + effect(instruction, jumps)
            if depth < loaded or (depth == loaded and not instruction.opname.startswith(_STEERING)):
                return instruction.opname in CALLS and depth < loaded
            at = max(after, at + 1) if at + 1 in self.depths else after

    def live_after(self, index: int) -> frozenset[str]:
        """The variables that the code may read before it assigns them. Cells are always live."""
        if index not in self._live:
            self._live[index] = self._live_from([after for after, _ in (*self.following(index), *self.handlers(index))])
        return self._live[index]

    def live_at(self, index: int) -> frozenset[str]:
        """Likewise, before that instruction is made."""
        if index not in self._live_before:
            self._live_before[index] = self._live_from([index])
        return self._live_before[index]

    def _live_from(self, starts: list[int]) -> frozenset[str]:
        sees_all = not _SEES_ALL_VARIABLES.isdisjoint(self.code.co_names)
        plain = (name for name in self.code.co_varnames if sees_all or not self._read_later[name].isdisjoint(starts))
        return frozenset((*plain, *self.code.co_cellvars, *self.code.co_freevars))

    @functools.cached_property
    def _read_later(self) -> dict[str, set[int]]:
        """For each variable, the instructions from which on it may be read before it is assigned."""
        sources: dict[int, list[int]] = {}
        reads, stores = ({name: set[int]() for name in self.code.co_varnames} for _ in range(2))
        for index, instruction in enumerate(self.instructions):
            for after, _ in (*self.following(index), *self.handlers(index)):
                sources.setdefault(after, []).append(index)
            for name in reads.keys() & variables_of(instruction) if "FAST" in instruction.opname else ():
                is_stored_first = instruction.opname.startswith("STORE") and variables_of(instruction)[0] == name
                (stores if is_stored_first or instruction.opname == "STORE_FAST_STORE_FAST" else reads)[name].add(index)
        for name, found in reads.items():
            todo = list(found)
            while todo:
                earlier = set(sources.get(todo.pop(), ())) - found - stores[name]
                found |= earlier
                todo += earlier
        return reads

    @property
    def has_handlers(self) -> bool:
        return any(instruction.opname == "PUSH_EXC_INFO" for instruction in self.instructions)

    def is_assigned(self, name: str) -> bool:
        return any(
            instruction.opname.startswith("STORE_FAST") and name in variables_of(instruction)
            for instruction in self.instructions
        )


@functools.lru_cache(maxsize=4096)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@dataclass(frozen=True)
class WhileLoop:
    """A `while`, as its backward jumps show it."""

    number: int  # of its line
    first: int  # the indices of its instructions
    body: int  # passed once in each turn
    last: int


@functools.lru_cache(maxsize=4096)
def while_loops(code: CodeType) -> list[WhileLoop]:
    """Up to Python 3.13 the test stands before the body and again after it, and `continue` leads to the first."""
    flow, jumps = flow_of(code), dict[int, list[int]]()
    for index, instruction in enumerate(flow.instructions[: flow.handlers_begin]):
        if "BACKWARD" in instruction.opname and instruction.opname != "JUMP_BACKWARD_NO_INTERRUPT":
            head = flow.index_at(instruction.argval)
            if flow.instructions[head].opname not in ("FOR_ITER", "GET_ANEXT"):
                jumps.setdefault(head, []).append(index)
    found: list[WhileLoop] = []
    for head, sources in sorted(jumps.items()):
        before = [head - 1] if _follows_while_true(flow, head) else []
        positions = (flow.instructions[index].positions for index in (*before, head, *sources))
        number = min((at.lineno for at in positions if at and at.lineno), default=code.co_firstlineno)
        if found and head <= found[-1].last < sources[-1]:
            continued = found.pop()
            found.append(WhileLoop(min(number, continued.number), continued.first, head, sources[-1]))
        else:
            found.append(WhileLoop(number, head, head, sources[-1]))
    return [_past_the_test(flow, loop) for loop in found] if PYTHON.tests_while_once else found


def while_loops_around(frame: FrameType) -> list[WhileLoop]:
    """Those that it stands in, the innermost first."""
    loops = while_loops(frame.f_code)
    index = flow_of(frame.f_code).index_at(frame.f_lasti) if loops else 0
    return [loop for loop in reversed(loops) if loop.first <= index <= loop.last]


def _follows_while_true(flow: Flow, head: int) -> bool:
    """A NOP is all that is left of that line, or of a `try`. From Python 3.14 on, it is inside the loop."""
    is_try = flow.handlers(head - 1) != flow.handlers(head)
    return flow.instructions[head - 1].opname == "NOP" and not is_try and not PYTHON.tests_while_once


def _past_the_test(flow: Flow, loop: WhileLoop) -> WhileLoop:
    """Its head is the test, which is passed once more than the body."""
    body = loop.body
    for index in range(loop.first, loop.last):
        instruction = flow.instructions[index]
        if instruction.positions and instruction.positions.lineno != loop.number:
            return dataclasses.replace(loop, body=index if body != loop.body else body)
        if instruction.opname.startswith("POP_JUMP_"):
            body = index + 1
    return loop
