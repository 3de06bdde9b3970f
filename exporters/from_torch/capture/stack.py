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
import sys
import sysconfig
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from stillgraph.exporters.from_torch.capture.flow import CALLS, effect, flow_of

EMPTY = object()  # an unbound variable, or the unused half of a callee

_WORD = ctypes.sizeof(ctypes.c_void_p)
_RECORD_AT = 3 * _WORD  # PyFrameObject.f_frame
_SLOTS_AT = {(3, 11): 72, (3, 12): 72, (3, 13): 72, (3, 14): 80}  # _PyInterpreterFrame.localsplus
_FUNCTION_AT = 0 if sys.version_info < (3, 12) else 2 * _WORD  # f_func, later f_funcobj
_TAG, _TAGGED_INT = 3, 3  # Python 3.14 keeps flags in a reference's lowest bits
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_TESTS = ("POP_JUMP_", "JUMP_IF_")


@dataclass(frozen=True)
class Frame:
    """A frame as it stands inside one step."""

    frame: FrameType
    place: int
    step: dis.Instruction
    _waiting: int  # how many values lie below the step's operands
    _depth: int

    @classmethod
    def of(cls, frame: FrameType) -> Frame | None:
        flow = flow_of(frame.f_code)
        place = flow.place_at(frame.f_lasti)
        if not _is_readable() or frame.f_code.co_flags & _ASYNC or place not in flow.depths:
            return None
        step, depth = flow.steps[place], flow.depths[place]
        return cls(frame, place, step, depth if flow.is_stop(frame.f_lasti) else depth - _operand_count(step), depth)

    def variables(self) -> dict[str, Any]:
        """A cell is given as the cell."""
        names = _slot_names(self.frame.f_code)
        return dict(zip(names, _slots(self.frame, 0, len(names)), strict=True))

    def assign(self, name: str, value: Any) -> None:
        """To a variable that is no cell."""
        if sys.version_info >= (3, 13):
            self.frame.f_locals[name] = value
            return
        place = _slot_names(self.frame.f_code).index(name)
        slot = ctypes.c_size_t.from_address(_record_of(self.frame) + _SLOTS_AT[sys.version_info[:2]] + place * _WORD)
        old = _referent(slot.value)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        slot.value = id(value)
        if old is not EMPTY:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))

    def _stack(self, start: int, stop: int) -> list[Any]:
        return _slots(self.frame, len(_slot_names(self.frame.f_code)) + start, stop - start)

    def waiting(self) -> list[Any]:
        return self._stack(0, self._waiting)

    def callee(self) -> Any:
        assert self.step.opname in CALLS
        (first,) = self._stack(self._waiting, self._waiting + 1)
        return self._stack(self._waiting + 1, self._waiting + 2)[0] if first is EMPTY else first

    def operands(self) -> list[Any]:
        """Not for a step that may call a Python function directly: that one takes them over, and may free them."""
        assert self.has_live_operands
        return self._stack(self._waiting, self._depth)

    @property
    def has_live_operands(self) -> bool:
        """`f(*items)` makes a tuple of a list, which is then freed unless a variable holds it."""
        if self.step.opname != "CALL_FUNCTION_EX":
            return True
        before = flow_of(self.frame.f_code).steps[self.place - 1].opname
        return before in ("LOAD_FAST", "LOAD_FAST_BORROW") and not self.step.arg and not self.step.is_jump_target


def _operand_count(step: dis.Instruction) -> int:
    if step.opname.startswith(_TESTS) or step.opname in ("FOR_ITER", "LOAD_ATTR", "LOAD_METHOD"):
        return 1
    if step.opname == "SEND":
        return 2
    return max(1 - effect(step), 1) - (1 if step.opname.startswith(("STORE_", "DELETE_")) else 0)


def _slot_names(code: CodeType) -> list[str]:
    return [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]


def function_of(frame: FrameType) -> Any:
    """The function that a frame runs, or None where that cannot be read."""
    return _referent(_words_at(frame, _FUNCTION_AT, 1)[0]) if _is_readable() else None


def _record_of(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + _RECORD_AT).value


def _words_at(frame: FrameType, offset: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(_record_of(frame) + offset))


def _words(frame: FrameType, first: int, count: int) -> list[int]:
    return _words_at(frame, _SLOTS_AT[sys.version_info[:2]] + first * _WORD, count)


def _slots(frame: FrameType, first: int, count: int) -> list[Any]:
    return [_referent(word) for word in _words(frame, first, count)]


def _referent(word: int) -> Any:
    if word & _TAG == _TAGGED_INT:
        return word >> 2
    return ctypes.cast(word & ~_TAG, ctypes.py_object).value if word & ~_TAG else EMPTY


@functools.cache
def _is_readable() -> bool:
    is_usual = sys.implementation.name == "cpython" and _WORD == 8 and object.__basicsize__ == 2 * _WORD
    if not is_usual or sysconfig.get_config_var("Py_GIL_DISABLED") or sys.version_info[:2] not in _SLOTS_AT:
        return False

    def probe(variable: object, operand: object) -> list[object]:
        return [operand, _words(sys._getframe(), 0, 3) + _words_at(sys._getframe(), _FUNCTION_AT, 1)]

    marks = object(), object()
    found: Any = probe(*marks)[1]
    return [word & ~_TAG for word in found] == [id(marks[0]), id(marks[1]), id(marks[1]), id(probe)]


def is_looped_over(function: Any, caller: FrameType) -> bool:
    """Whether `caller` itself calls `function`, and hands the result to a `for` and to nothing else."""
    frame = Frame.of(caller)
    if (
        frame is None
        or frame.step.opname not in CALLS
        or getattr(frame.callee(), "__func__", frame.callee()) is not function
    ):
        return False
    return flow_of(caller.f_code).steps[frame.place + 1].opname == "GET_ITER"
