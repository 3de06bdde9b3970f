"""Reads the variables and the operand stack of a running frame.

Python does not show the stack: the iterator of a `for`, a half-built list, the left side of `f(x) + g(x)`.
So we read the interpreter's own record, on the versions whose layout we know and once a probe has confirmed it.
Only slots that the bytecode proves to be in use are touched. Elsewhere there is no answer, and no paths join.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
from dataclasses import dataclass
from types import CodeType, FrameType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Literal

from stillgraph._python import versions
from stillgraph._python.flow import CALLS, OPERANDS, effect, flow_of
from stillgraph._python.versions import PYTHON

EMPTY = object()  # an unbound variable, or the unused half of a callee

_WORD = ctypes.sizeof(ctypes.c_void_p)
_RECORD_AT = 3 * _WORD  # PyFrameObject.f_frame
_TAG, _TAGGED_INT = 3, 3  # Python 3.14 keeps flags in a reference's lowest bits
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_TESTS = ("POP_JUMP_", "JUMP_IF_")


@dataclass(frozen=True)
class Frame:
    """A running frame, which waits inside one instruction for a call that it has made."""

    frame: FrameType
    index: int
    instruction: dis.Instruction
    _waiting: int  # how many values lie below the instruction's operands
    _depth: int

    @classmethod
    def of(cls, frame: FrameType) -> Frame | None:
        flow = flow_of(frame.f_code)
        index = flow.index_at(frame.f_lasti)
        if not are_readable() or frame.f_code.co_flags & _ASYNC or index not in flow.depths:
            return None
        instruction, depth = flow.instructions[index], flow.depths[index]
        waiting = depth if flow.is_stop(frame.f_lasti) else depth - _operand_count(instruction)
        return cls(frame, index, instruction, waiting, depth) if waiting >= 0 else None  # a debugger stops anywhere

    @property
    def is_calling(self) -> bool:
        return self.instruction.opname in CALLS

    @property
    def is_testing_truth(self) -> bool:
        is_test = self.instruction.opname.startswith((*_TESTS, "TO_BOOL", "UNARY_NOT"))
        return is_test or (self.is_calling and self.callee() is bool)

    @property
    def is_iterating(self) -> bool:
        return self.instruction.opname == "FOR_ITER"

    @property
    def is_searching(self) -> bool:
        """With `in`."""
        return self.instruction.opname == "CONTAINS_OP"

    @property
    def is_comparing(self) -> bool:
        return self.instruction.opname == "COMPARE_OP"

    @property
    def operation(self) -> Literal["subscript", "store", "in place", "other"] | None:
        """What kind of operator it is at, if it is at one."""
        name, symbol = self.instruction.opname, self.instruction.argrepr
        if name not in OPERANDS or name.startswith("STORE_"):
            return "store" if name in OPERANDS else None
        if name == "BINARY_OP" and symbol.endswith("="):
            return "in place"
        return "subscript" if name in ("BINARY_SUBSCR", "BINARY_SLICE") or symbol == "[]" else "other"

    @property
    def drops_result(self) -> bool:
        """Whether nothing reads what this instruction gives."""
        flow = flow_of(self.frame.f_code)
        taking = flow.instructions[self.index + 1]
        is_dead = taking.opname == "STORE_FAST" and taking.argval not in flow.live_after(self.index + 1)
        return is_dead or taking.opname == "POP_TOP"

    def may_pass_only(self, value: Any) -> bool:
        """Whether the call in progress has no other argument, and passes this one by position."""
        if self.instruction.opname == "CALL_FUNCTION_EX":
            arguments = self.operands()[2] if self.has_live_operands else None
            return type(arguments) is not tuple or (len(arguments) == 1 and arguments[0] is value)
        before = flow_of(self.frame.f_code).instructions[self.index - 1 - PYTHON.has_precall]
        return self.instruction.arg == 1 and self.operands()[-1] is value and before.opname != "KW_NAMES"

    def variables(self) -> dict[str, Any]:
        """A cell is given as the cell."""
        names = _slot_names(self.frame.f_code)
        return dict(zip(names, _slots(self.frame, 0, len(names)), strict=True))

    def assign(self, name: str, value: Any) -> None:
        """To a variable that is no cell."""
        if PYTHON.locals_write_through:
            self.frame.f_locals[name] = value
            return
        _store(self.frame, _slot_names(self.frame.f_code).index(name), value)

    def can_assign_waiting(self, index: int) -> bool:
        """Whether that slot holds an operand of the program's. A method's `self` and a handler's offset are not."""
        slot, stack = len(_slot_names(self.frame.f_code)) + index, self.waiting()
        is_self = index > 0 and type(stack[index - 1]) in (MethodDescriptorType, WrapperDescriptorType)
        is_offset = any(x is None or issubclass(type(x), BaseException) for x in stack[index + 1 : index + 2])
        return not is_self and not is_offset and _words(self.frame, slot, 1)[0] & _TAG != _TAGGED_INT

    def assign_waiting(self, index: int, value: Any) -> None:
        _store(self.frame, len(_slot_names(self.frame.f_code)) + index, value)

    def _stack(self, start: int, stop: int) -> list[Any]:
        return _slots(self.frame, len(_slot_names(self.frame.f_code)) + start, stop - start)

    def waiting(self) -> list[Any]:
        return self._stack(0, self._waiting)

    def callee(self) -> Any:
        assert self.is_calling
        (first,) = self._stack(self._waiting, self._waiting + 1)
        return self._stack(self._waiting + 1, self._waiting + 2)[0] if first is EMPTY else first

    def operands(self) -> list[Any]:
        """Not where a Python function may be called directly: that one takes them over, and may free them."""
        assert self.has_live_operands
        return self._stack(self._waiting, self._depth)

    @property
    def has_live_operands(self) -> bool:
        """`f(*items)` makes a tuple of a list, which is then freed unless a variable holds it."""
        if self.instruction.opname != "CALL_FUNCTION_EX":
            return True
        before = flow_of(self.frame.f_code).instructions[self.index - 1].opname
        return (
            before in ("LOAD_FAST", "LOAD_FAST_BORROW")
            and not self.instruction.arg
            and not self.instruction.is_jump_target
        )


def _operand_count(instruction: dis.Instruction) -> int:
    if instruction.opname.startswith(_TESTS) or instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return 1
    if instruction.opname in ("FOR_ITER", "SEND"):
        return PYTHON.iterator_slots + (instruction.opname == "SEND")
    return max(1 - effect(instruction), 1) - (1 if instruction.opname.startswith(("STORE_", "DELETE_")) else 0)


def _slot_names(code: CodeType) -> list[str]:
    return [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]


def function_of(frame: FrameType) -> Any:
    """The function that a frame runs, or None where that cannot be read."""
    return _referent(_words_at(frame, PYTHON.function_at, 1)[0]) if are_readable() else None


def _record_of(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + _RECORD_AT).value


def _words_at(frame: FrameType, offset: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(_record_of(frame) + offset))


def _words(frame: FrameType, first: int, count: int) -> list[int]:
    return _words_at(frame, PYTHON.slots_at + first * _WORD, count)


def _slots(frame: FrameType, first: int, count: int) -> list[Any]:
    return [_referent(word) for word in _words(frame, first, count)]


def _store(frame: FrameType, index: int, value: Any) -> None:
    slot = ctypes.c_size_t.from_address(_record_of(frame) + PYTHON.slots_at + index * _WORD)
    old, is_counted = _referent(slot.value), not slot.value & _TAG
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    slot.value = id(value)
    if old is not EMPTY and is_counted:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def _referent(word: int) -> Any:
    if word & _TAG == _TAGGED_INT:
        return word >> 2
    return ctypes.cast(word & ~_TAG, ctypes.py_object).value if word & ~_TAG else EMPTY


@functools.cache
def are_readable() -> bool:
    is_usual = versions.is_known() and _WORD == 8 and object.__basicsize__ == 2 * _WORD
    if not is_usual or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False

    def probe(variable: object, operand: object) -> list[object]:
        return [operand, _words(sys._getframe(), 0, 3) + _words_at(sys._getframe(), PYTHON.function_at, 1)]

    marks = object(), object()
    found: Any = probe(*marks)[1]
    return [word & ~_TAG for word in found] == [id(marks[0]), id(marks[1]), id(marks[1]), id(probe)]


def _after_call(function: Any, caller: FrameType) -> dis.Instruction | None:
    """The instruction that gets the result, if `caller` itself calls `function`."""
    frame = Frame.of(caller)
    if frame is None or not frame.is_calling or getattr(frame.callee(), "__func__", frame.callee()) is not function:
        return None
    return flow_of(caller.f_code).instructions[frame.index + 1]


def is_called_by(function: Any, caller: FrameType) -> bool:
    """Whether `caller` itself calls `function`, so that no C code looks at the result."""
    return _after_call(function, caller) is not None


def later_callees(function: Any, caller: FrameType) -> list[Any]:
    """If `caller` is at `g(f(function(...)))`, then `f` and `g`."""
    if not is_called_by(function, caller) or (frame := Frame.of(caller)) is None:
        return []
    stack, found = frame.waiting(), []
    for instruction in flow_of(caller.f_code).instructions[frame.index + 1 :]:
        if instruction.opname not in ("PRECALL", "CALL") or instruction.arg != 1:
            break
        if instruction.opname == "CALL":
            pair, stack = stack[-2:], stack[:-2]
            found.append(pair[1] if pair[0] is EMPTY else pair[0])
    return found


def is_looped_over(function: Any, caller: FrameType) -> bool:
    """Whether `caller` itself calls `function`, and hands the result to a `for` and to nothing else."""
    taking = _after_call(function, caller)
    return taking is not None and taking.opname == "GET_ITER"


def is_only_looped_over(function: Any, caller: FrameType) -> bool:
    """Likewise, but the result may wait in a variable that only `for` loops read."""
    taking, code = _after_call(function, caller), caller.f_code
    if taking is None or taking.opname != "STORE_FAST" or {"locals", "vars", "eval"} & {*code.co_names}:
        return is_looped_over(function, caller)
    return all(
        following.opname == "GET_ITER" and one.argval == taking.argval
        for one, following in itertools.pairwise(flow_of(code).instructions)
        if "LOAD_FAST" in one.opname and taking.argval in (one.argval if type(one.argval) is tuple else [one.argval])
    )
