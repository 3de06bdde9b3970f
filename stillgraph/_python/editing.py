"""Edits a function's bytecode, instruction by instruction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from bytecode import BinaryOp, Bytecode, Compare, Instr
from bytecode.instr import InstrLocation

from stillgraph._python.flow import CALLS, OPERANDS, flow_of
from stillgraph._python.versions import PYTHON

_TESTS_RESULT = 16  # a bit of a comparison's argument


@dataclass(frozen=True)
class Filter:
    """A function for edited code to call, as `filter @ value`: that form of call is the same in every version."""

    function: Callable[[Any], Any]

    def __matmul__(self, value: Any) -> Any:
        return self.function(value)

    @property
    def instructions(self) -> list[tuple[Any, ...]]:
        """They put its result in the place of the top of the stack."""
        return [("LOAD_CONST", self), ("SWAP", 2), ("BINARY_OP", BinaryOp.MATRIX_MULTIPLY)]


def edited(code: CodeType, edit: Callable[[int, Instr], Iterable[Any]], keeps_depths: bool = False) -> Bytecode:
    """`edit` gets each instruction with its index, and gives instructions (or tuples of their parts) and labels."""
    listing, indices = Bytecode.from_code(code, conserve_exception_block_stackdepth=keeps_depths), itertools.count()
    items: list[Any] = []
    for item in listing:
        if isinstance(item, Instr):
            item.location = _encodable(item.location)
            items += spelled_out(edit(next(indices), item), item.location)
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


def with_callee_filtered(code: CodeType, call: int, function: Callable[[Any], Any]) -> CodeType:
    """A method reaches `function` bound to its object."""
    flow, start = flow_of(code), call - PYTHON.has_precall * (flow_of(code).instructions[call].opname == "CALL")
    start -= flow.instructions[start - 1].opname == "KW_NAMES"
    depth = flow.depths[start] - flow.depths[call + 1] + PYTHON.null_follows_callee
    swap = [("SWAP", depth)] * (depth > 1)
    below = flow.depths[call + 1] - 1  # the slots under the callee
    load = next(at for at in reversed(range(start)) if flow.depths.get(at) in (below, below + 1))

    def edit(index: int, own: Instr) -> list[Any]:
        if index == start:
            return [*swap, *Filter(function).instructions, *swap, own]
        return _as_attribute(own) if index == load else [own]

    return edited(code, edit).to_code()


def _as_attribute(load: Instr) -> list[Any]:
    """Python loads a method as a function and its object, in the two slots of a callee and its null."""
    null = [("PUSH_NULL",), *[("SWAP", 2)] * (not PYTHON.null_follows_callee)]
    argument: Any = load.arg
    if load.name == "LOAD_METHOD":
        return [("LOAD_ATTR", argument), *null]
    return [("LOAD_ATTR", (False, argument[1])), *null] if load.name == "LOAD_ATTR" and argument[0] else [load]


def with_operand_filtered(code: CodeType, index: int, function: Callable[[Any], Any]) -> CodeType:
    """The last one of that instruction."""
    extra = Filter(function).instructions
    return edited(code, lambda at, instruction: [*extra, instruction] if at == index else [instruction]).to_code()


def with_operands_filtered(
    code: CodeType, index: int, function: Callable[[tuple[Any, ...]], Sequence[Any]]
) -> CodeType:
    """Of an instruction that `OPERANDS` lists, in the stack's order. Its like on the lines beside it get the same."""
    instructions = flow_of(code).instructions
    extra, line = operands_filtered(instructions[index].opname, function), _line_of(code, index)

    def edit(at: int, own: Instr) -> list[Any]:
        is_alike = (instructions[at].opname, instructions[at].arg) == (
            instructions[index].opname,
            instructions[index].arg,
        )
        is_done = instructions[at - 1].opname == "UNPACK_SEQUENCE" or isinstance(instructions[at - 2].argval, Filter)
        is_beside = is_alike and not is_done and abs(_line_of(code, at) - line) <= 1
        return [*extra, own] if at == index or is_beside else [own]

    return edited(code, edit).to_code()


def _line_of(code: CodeType, index: int) -> int:
    positions = flow_of(code).instructions[index].positions
    return (positions and positions.lineno) or 0


def with_callees_filtered(
    code: CodeType, names: Container[object], function: Callable[[Any], Any], also: int | None = None
) -> CodeType:
    """For each call of something under one of the `names`, and the call at `also`."""
    flow = flow_of(code)
    calls = [at for at, one in enumerate(flow.instructions) if one.opname in CALLS and at + 1 in flow.depths]
    for call in reversed([at for at in calls if at == also or _callee_name(code, at) in names]):
        code = with_callee_filtered(code, call, function)
    return code


def operands_filtered(name: str, function: Callable[[tuple[Any, ...]], Sequence[Any]]) -> list[tuple[Any, ...]]:
    reversing = Filter(lambda operands: function(operands)[::-1])
    return [("BUILD_TUPLE", OPERANDS[name]), *reversing.instructions, ("UNPACK_SEQUENCE", OPERANDS[name])]


def with_orderings_filtered(code: CodeType, compared: Callable[[Any], Sequence[Any]]) -> CodeType:
    """`compared` gets the operands of each `<` and its like."""
    flow = flow_of(code)

    def edit(index: int, own: Instr) -> list[Any]:
        is_ordering = own.name == "COMPARE_OP" and flow.instructions[index].argval in ("<", "<=", ">", ">=")
        return [*operands_filtered(own.name, compared), own] if is_ordering else [own]

    return edited(code, edit).to_code()


def _callee_name(code: CodeType, call: int) -> object:
    """`sort` of `np.sort(x)`, of `x.sort()` and of `sort(x)`."""
    flow = flow_of(code)
    loaded = flow.depths[call + 1] + 1
    last = next(at for at in reversed(range(call)) if flow.depths.get(at, loaded + 1) <= loaded - 1)
    while flow.instructions[last + 1].opname in ("LOAD_ATTR", "LOAD_METHOD") and flow.depths[last + 1] == loaded:
        last += 1
    return flow.instructions[last - (flow.instructions[last].opname == "PUSH_NULL")].argval


def is_at_fused_test(frame: FrameType) -> bool:
    """Whether one instruction compares and tests. It might be comparing two lists entry by entry, out of sight."""
    flow = flow_of(frame.f_code)
    instruction = flow.instructions[flow.index_at(frame.f_lasti)]
    return PYTHON.has_to_bool and instruction.opname == "COMPARE_OP" and bool((instruction.arg or 0) & _TESTS_RESULT)


def with_tests_apart(code: CodeType) -> CodeType:
    def edit(index: int, own: Instr) -> list[Any]:
        if own.name == "COMPARE_OP" and isinstance(own.arg, Compare) and own.arg & _TESTS_RESULT:
            return [("COMPARE_OP", Compare(own.arg - _TESTS_RESULT)), ("TO_BOOL",)]
        return [own]

    return edited(code, edit).to_code() if PYTHON.has_to_bool else code


def with_inner(code: CodeType) -> list[CodeType]:
    """It and the code of the functions that it makes."""
    return [code, *(c for const in code.co_consts if isinstance(const, CodeType) for c in with_inner(const))]


def with_replaced(code: CodeType, old: CodeType, new: CodeType) -> CodeType:
    if code is old:
        return new
    if not any(part is old for part in with_inner(code)):
        return code
    consts = (with_replaced(const, old, new) if type(const) is CodeType else const for const in code.co_consts)
    return code.replace(co_consts=tuple(consts))
