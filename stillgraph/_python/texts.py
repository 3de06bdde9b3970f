"""Tells whether text that a frame is making goes nowhere but to a log.

It follows the text through the bytecode, into helpers and out to callers. Whatever is not listed counts as a use.
"""

from __future__ import annotations

import builtins
import dis
import gc
import inspect
import io
import logging
import os
import pprint
import sys
import types
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stillgraph._python import looping_builtins
from stillgraph._python.flow import CALLS, Flow, effect, flow_of, variables_of
from stillgraph._python.frames import EMPTY, Frame
from stillgraph._python.origins import outward
from stillgraph._python.versions import PYTHON

Printers = Sequence[Any] | None  # more functions that only print. None if the model may read back what is printed

_TEXT, _OTHER = object(), object()
_NOWHERE = -1  # the index after a return
_MOST_HELPERS = 4
_LOGGING = {"logging", "warnings", "loguru", "structlog", "absl", "rich", "tqdm", "bdb", "_pydevd_bundle"}
_PRINTING = (print, pprint.pprint, pprint.pp, warnings.warn)
_RAISING = ("transformers.utils.import_utils", "torch_compilable_check")  # an assertion, with its text in a closure
_FORMATTING = (str, repr, ascii, format, list, tuple, dict, map, pprint.pformat, os.path.join)
_FORMATTING += tuple(looping_builtins.REPLACEMENTS[kind] for kind in (list, tuple, map))
_CARRYING = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_CONST_KEY_MAP")
_CARRYING += ("LIST_TO_TUPLE", "CALL_INTRINSIC_1", "GET_ITER", "BINARY_SLICE")  # type: ignore[assignment]
_IDLE = ("NOP", "NOT_TAKEN", "RESUME", "PRECALL", "KW_NAMES", "JUMP_FORWARD", "JUMP_BACKWARD")
_IDLE += ("MAKE_CELL", "COPY_FREE_VARS")  # type: ignore[assignment]
_TAKING = ("STORE_", "DELETE_", "POP_", "JUMP_IF_", "RETURN_", "MAP_ADD", "SET_", "DICT_")
_DROPPING = ("POP_TOP", "POP_EXCEPT", "END_FOR", "POP_ITER", "RAISE_VARARGS", "RERAISE", "PRINT_EXPR")


class _Used(Exception):
    pass


def is_in_logging(innermost: types.FrameType) -> bool:
    return any(str(frame.f_globals.get("__name__")).partition(".")[0] in _LOGGING for frame in outward(innermost))


def ends_in_a_log(innermost: types.FrameType, printers: Printers, is_result: bool, is_native: bool = False) -> bool:
    """With `is_result`, the text is what the present instruction gives; with `is_native`, what its C function does."""
    is_text = not is_native
    for running in outward(innermost):
        if running.f_code is looping_builtins.collected.__code__:  # it returns what it gets
            is_result = True
            continue
        frame = Frame.of(running)
        if frame is None:
            return False
        flow, stack = flow_of(running.f_code), frame.waiting()
        walk = _Walk(flow, running.f_globals, printers, _MOST_HELPERS)
        try:
            if frame.instruction.opname == "FOR_ITER":
                walk.run(frame.index + 1, (*stack, *[_OTHER] * PYTHON.iterator_slots, _TEXT), running.f_locals)
            elif is_native or (is_result and (frame.instruction.opname not in CALLS or _runs_python(frame.callee()))):
                walk.run(frame.index + 1, (*stack, _TEXT), running.f_locals)
            else:
                operands = _operands_with_text(frame, flow.depths[frame.index] - len(stack))
                walk.run(frame.index, (*stack, *operands), running.f_locals)
        except _Used:
            return False
        if not walk.returns_text:
            return True
        is_result, is_native = True, False
    return is_text  # a file has no output for text


def _operands_with_text(frame: Frame, count: int) -> list[Any]:
    """Of an instruction that is making the text. Any argument may be the stand-in."""
    if frame.instruction.opname not in CALLS:
        return [*[_OTHER] * (count - 1), _TEXT]
    if _runs_python(frame.callee()) or count == 2 or not frame.has_live_operands:
        return [frame.callee(), *[_TEXT] * (count - 1)]
    operands = frame.operands()
    arguments = [value if isinstance(value, io.IOBase) else _TEXT for value in operands[2:]]
    return [*operands[:2], *arguments[:-1], operands[-1] if frame.instruction.opname == "CALL_KW" else arguments[-1]]


def _runs_python(callee: Any) -> bool:
    return isinstance(callee, (types.FunctionType, types.MethodType)) or inspect.isfunction(type(callee).__call__)


@dataclass
class _Walk:
    """An abstract run of one function. Each value is the text, an object that is known, or something else."""

    flow: Flow
    variables: Mapping[str, Any]
    printers: Printers
    helpers: int
    returns_text: bool = False

    def run(self, index: int, stack: tuple[Any, ...], local: Mapping[str, Any]) -> None:
        todo, seen = [(index, list(stack), dict(local))], set()
        while todo:
            index, values, names = todo.pop()
            holders = frozenset(name for name, value in names.items() if value is _TEXT)
            state = index, holders, tuple(value is _TEXT for value in values)
            if state in seen or not (holders or any(state[2])):
                continue
            seen.add(state)
            for after, depth in self.flow.handlers(index):
                todo.append((after, [*[*values, _OTHER][: depth - 1], _OTHER], dict(names)))
            for after, jump in self.flow.following(index) or [(_NOWHERE, False)]:
                next_values, next_names = list(values), dict(names)
                self._execute(index, jump, next_values, next_names)
                todo += [] if after == _NOWHERE else [(after, next_values, next_names)]

    def _execute(self, index: int, jump: bool, stack: list[Any], local: dict[str, Any]) -> None:
        instruction = self.flow.instructions[index]
        name, change = instruction.opname, effect(instruction, jump)
        if name.startswith(_IDLE):
            return
        if "_FAST" in name:
            _on_variables(instruction, stack, local)
        elif name == "COPY":
            stack.append(stack[-instruction.argval])
        elif name == "SWAP":
            stack[-1], stack[-instruction.argval] = stack[-instruction.argval], stack[-1]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [_attribute(stack.pop(), instruction.argval), *[EMPTY] * change]
        elif name.startswith(("LOAD_", "PUSH_NULL")) and change > 0:
            stack += [self._loaded(instruction, local), *[EMPTY] * (change - 1)]
        elif name in CALLS:
            stack[change - 1 :] = [self._called(index, stack[change - 1 :])]
        elif name in ("RETURN_VALUE", "YIELD_VALUE"):
            self.returns_text |= stack[-1] is _TEXT
            stack[-1] = _OTHER
        else:
            _on_operands(instruction, change, stack)

    def _loaded(self, instruction: dis.Instruction, local: dict[str, Any]) -> Any:
        if instruction.opname == "LOAD_GLOBAL":
            return self.variables.get(instruction.argval, vars(builtins).get(instruction.argval, _OTHER))
        if instruction.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
            return AssertionError if "ASSERTION" in f"{instruction.opname}{instruction.argrepr}".upper() else _OTHER
        known = {"LOAD_CONST": instruction.argval, "PUSH_NULL": EMPTY}
        return (
            local.get(instruction.argval, _OTHER)
            if instruction.opname == "LOAD_DEREF"
            else known.get(instruction.opname, _OTHER)
        )

    def _called(self, index: int, operands: list[Any]) -> Any:
        callee, *arguments = (operand for operand in operands if operand is not EMPTY)
        if not any(operand is _TEXT for operand in operands):
            if any(callee is function for function in (locals, vars, eval, exec)):
                raise _Used
            return logging.root if callee is logging.getLogger else _OTHER
        keywords = self._keywords(index, arguments)
        if isinstance(callee, types.MethodType):
            arguments, callee = [callee.__self__, *arguments], callee.__func__
        if _prints(callee, arguments, keywords, self.flow.code, self.printers):
            return _OTHER
        if callee is _TEXT or _formats(callee):
            return _TEXT
        if isinstance(callee, types.FunctionType) and self.helpers:
            helper = _Walk(flow_of(callee.__code__), callee.__globals__, self.printers, self.helpers - 1)
            helper.run(0, (), _parameters(callee, arguments, keywords))
            return _TEXT if helper.returns_text else _OTHER
        raise _Used

    def _keywords(self, index: int, arguments: list[Any]) -> dict[str, Any] | None:
        """Takes them off the arguments. None for a call with `*` or `**`."""
        instructions = self.flow.instructions
        if instructions[index].opname == "CALL_FUNCTION_EX":
            return None
        named = [
            self.flow.code.co_consts[instruction.arg or 0]
            for instruction in instructions[index - 2 : index]
            if instruction.opname == "KW_NAMES"
        ]
        names = arguments.pop() if instructions[index].opname == "CALL_KW" else next(iter(named), ())
        return {name: arguments.pop() for name in reversed(names)} if isinstance(names, tuple) else None


def _on_variables(instruction: dis.Instruction, stack: list[Any], local: dict[str, Any]) -> None:
    actions = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    for action, name in zip(actions, variables_of(instruction), strict=True):
        if action == "LOAD":
            stack.append(local.get(name, _OTHER))
        else:
            local[name] = stack.pop() if action == "STORE" else _OTHER


def _on_operands(instruction: dis.Instruction, change: int, stack: list[Any]) -> None:
    name = instruction.opname
    if name in ("LIST_APPEND", "LIST_EXTEND"):
        added = stack.pop()
        stack[-instruction.argval] = _TEXT if added is _TEXT else stack[-instruction.argval]
        return
    if name in ("PUSH_EXC_INFO", "WITH_EXCEPT_START", "CHECK_EXC_MATCH", "FOR_ITER"):
        top = stack[-1] if name == "FOR_ITER" else _OTHER
        replaced = 1 if name == "CHECK_EXC_MATCH" else 0
        stack[len(stack) - replaced + min(change, 0) :] = [top] * (max(change, 0) + replaced)
        return
    makes_nothing = name.startswith((*_TAKING, *_DROPPING))
    if name == "RETURN_GENERATOR" or (name.startswith("BUILD_") and change > 0):
        stack.append(_OTHER)
        return
    count = -change if makes_nothing and change <= 0 else max(1 - change, 1)
    operands = [stack.pop() for _ in range(count)][::-1]
    has_text = any(operand is _TEXT for operand in operands)
    if has_text and not name.startswith(_DROPPING) and not _carries(instruction, operands):
        raise _Used
    stack += [_TEXT if has_text else _OTHER] * (count + change)


def _carries(instruction: dis.Instruction, operands: list[Any]) -> bool:
    """Whether the instruction only makes more text of it."""
    if (
        instruction.opname == "BINARY_OP" and instruction.argrepr == "+="
    ):  # on a list, it would show through other names
        return operands[0] is _TEXT or isinstance(operands[0], str)
    if instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]":
        return operands[1] is not _TEXT
    if instruction.opname == "BUILD_MAP":
        return not any(key is _TEXT for key in operands[::2])
    return instruction.opname.startswith(_CARRYING) or (
        instruction.opname == "BINARY_OP" and instruction.argrepr in "+%*"
    )


def _attribute(holder: Any, name: str) -> Any:
    """Without running any of the model's code."""
    if holder is _TEXT or holder is _OTHER:
        return holder
    found = inspect.getattr_static(holder, name, _OTHER)
    is_inherited = found is getattr(type(holder), name, None) and not isinstance(holder, type)
    if is_inherited and isinstance(found, (types.FunctionType, types.MethodDescriptorType)):
        return types.MethodType(found, holder)
    return found.__func__ if isinstance(found, staticmethod) else found


def _prints(
    callee: Any, arguments: list[Any], keywords: dict[str, Any] | None, code: types.CodeType, printers: Printers
) -> bool:
    if str(getattr(callee, "__module__", "")).partition(".")[0] in _LOGGING:
        return True
    if isinstance(callee, types.FunctionType) and (callee.__module__, callee.__name__) == _RAISING:
        return True
    if printers is None:
        return False
    if any(callee is function for function in (*_PRINTING, *printers)):
        if keywords is None:
            return "file" not in code.co_consts or not {"stderr", "stdout"}.isdisjoint(code.co_names)
        return _is_never_read(keywords.get("file", keywords.get("stream", sys.stdout)))
    stream = getattr(callee, "__self__", arguments[0] if arguments else None)
    return getattr(callee, "__name__", "") == "write" and _is_never_read(stream)


def _is_never_read(stream: Any) -> bool:
    if stream is sys.stdout or stream is sys.stderr or stream is None:
        return True
    return hasattr(type(stream), "readable") and not stream.closed and not stream.readable()


def _formats(callee: Any) -> bool:
    if isinstance(callee, type) and issubclass(callee, BaseException):
        return True  # where it is caught, it is followed anew
    is_of_str = getattr(callee, "__objclass__", type(getattr(callee, "__self__", None))) is str
    return is_of_str or any(callee is function for function in _FORMATTING)


def _parameters(function: types.FunctionType, arguments: list[Any], keywords: dict[str, Any] | None) -> dict[str, Any]:
    code = function.__code__
    named = code.co_argcount + code.co_kwonlyargcount
    starred = code.co_varnames[
        named : named + (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    ]
    if keywords is None:
        found = dict.fromkeys((*code.co_varnames[:named], *starred), _TEXT)
    else:
        found = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        found |= {name: value for name, value in keywords.items() if name in code.co_varnames[:named]}
        rest = [*arguments[code.co_argcount :], *(value for name, value in keywords.items() if name not in found)]
        found |= dict.fromkeys(starred, _TEXT if any(value is _TEXT for value in rest) else _OTHER)
    if any(found.get(name) is _TEXT for name in code.co_cellvars):
        raise _Used
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return found | {name: next(iter(gc.get_referents(cell)), _OTHER) for name, cell in cells}
