"""Rewrites a function so that it reports what Python gives an object no say in: `len`, `is`, `except`, `while`."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from bytecode import Instr

from stillgraph._python.comprehensions import append_to_box, branching_comprehensions, unboxed
from stillgraph._python.editing import Filter, edited, with_inner
from stillgraph._python.flow import Flow, effect, flow_of, while_loops
from stillgraph._python.versions import PYTHON

_BEFORE_A_CLOSURE = ("LOAD_CLOSURE", "LOAD_FAST", "BUILD_TUPLE")
_Edit = list[tuple[Any, ...]]


@dataclass(frozen=True)
class Rewrites:
    """What rewritten code calls."""

    globals: Mapping[int, Any]  # replacements, by the id of the original
    identity: Filter  # gets the pair of operands of `is`
    caught: Filter  # gets each exception that a handler gets
    extended: Filter  # gets the object whose `extend` gets a generator expression
    loop_entered: Filter  # gets the number of a `while` loop's line
    turn_begun: Filter  # likewise


def rewritten(code: CodeType, variables: dict[str, Any], rewrites: Rewrites) -> CodeType:
    """The same object if nothing changes. `variables` are its globals; the functions that it makes stay as they are."""
    flow, loops, comprehensions = flow_of(code), while_loops(code), branching_comprehensions(code)
    edits = [_edit(flow, index, variables, rewrites) for index in range(len(flow.instructions))]
    for found in comprehensions:
        box = ("COPY", flow.instructions[found.append].argval + 1)
        edits[found.start] = [("BUILD_LIST", 0), ("BUILD_LIST", 1)]
        edits[found.append] = [box, ("BUILD_TUPLE", 2), *Filter(append_to_box).instructions, ("POP_TOP",)]
    extensions = _extensions_by_generators(flow)
    if not any(edits) and not loops and not extensions:
        return code
    # What follows the instruction before a loop is passed on the way in only, since jumps lead past it.
    after = {loop.first - 1: _told(rewrites.loop_entered, loop.number) for loop in loops}
    for index in (index for index in after if flow.instructions[index].opname == "NOP"):
        after[index].append(("NOP",))  # it may tell the loop's line
    before = {loop.body: _told(rewrites.turn_begun, loop.number) for loop in loops}
    before |= {found.end: Filter(unboxed).instructions for found in comprehensions}
    before |= {index: [*before.get(index, ()), *rewrites.extended.instructions] for index in extensions}

    def edit(index: int, own: Instr) -> list[Any]:
        return [*before.get(index, ()), *(edits[index] or (own,)), *after.get(index, ())]

    return edited(code, edit).to_code()


def _edit(flow: Flow, index: int, variables: dict[str, Any], rewrites: Rewrites) -> _Edit:
    instruction = flow.instructions[index]
    if instruction.opname == "LOAD_GLOBAL":
        original = variables.get(instruction.argval, getattr(builtins, instruction.argval, None))
        replacement = rewrites.globals.get(id(original))
        if replacement and (isinstance(original, ModuleType) or flow.is_callee(index)):
            load, null = ("LOAD_CONST", replacement), [("PUSH_NULL",)] * ((instruction.arg or 0) & 1)
            return [load, *null] if PYTHON.null_follows_callee else [*null, load]
    if _tests_identity(flow, index):
        return [("BUILD_TUPLE", 2), *rewrites.identity.instructions, *[("UNARY_NOT",)] * bool(instruction.arg)]
    return [("PUSH_EXC_INFO",), *rewrites.caught.instructions] if instruction.opname == "PUSH_EXC_INFO" else []


def _told(function: Filter, number: int) -> _Edit:
    return [("LOAD_CONST", number), *function.instructions, ("POP_TOP",)]


def _tests_identity(flow: Flow, index: int) -> bool:
    before = flow.instructions[index - 1]
    is_with_none = before.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT") and before.argrepr == "None"
    return flow.instructions[index].opname == "IS_OP" and not is_with_none


def uses_is(code: CodeType) -> bool:
    """On anything but None, also in the functions that it makes."""
    flows = map(flow_of, with_inner(code))
    return any(_tests_identity(flow, index) for flow in flows for index in range(len(flow.instructions)))


def _extensions_by_generators(flow: Flow) -> list[int]:
    """The instructions that load the method in `items.extend(x for x in xs)`."""
    found = []
    for index, load in enumerate(flow.instructions):
        if load.opname in ("LOAD_METHOD", "LOAD_ATTR") and load.argval == "extend" and effect(load) == 1:
            later = (x for x in flow.instructions[index + 1 :] if not x.opname.startswith(_BEFORE_A_CLOSURE))
            if getattr(next(later).argval, "co_name", "") == "<genexpr>":
                found.append(index)
    return found
