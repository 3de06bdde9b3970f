"""All that the frames of a running model hold, where no C function between two of them holds more.

`sorted(xs, key=f)` keeps its keys in C, out of sight. So the ways in which one frame may have called the
next are listed, and under any other the state is unknown.
"""

from __future__ import annotations

import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stillgraph._python.exits import Continuation, ends_quietly
from stillgraph._python.flow import CALLS, flow_of
from stillgraph._python.frames import Frame, are_readable
from stillgraph._python.origins import outward

# They keep nothing but their operands while they call back.
_STATELESS = (bool, int, float, len, range, getattr, setattr, hasattr, operator.index, operator.truth, operator.not_)
_STEPPING = (next, any, all)
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
# Instructions that hand their operands to one method, and do nothing after it.
_METHODS = {
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP"), "__getitem__"),
    **dict.fromkeys(("STORE_SUBSCR", "STORE_SLICE"), "__setitem__"),
    **{"DELETE_SUBSCR": "__delitem__", "GET_ITER": "__iter__", "UNARY_NEGATIVE": "__neg__"},
}
_FORWARDING = weakref.WeakValueDictionary[int, types.CodeType]()


class HiddenState(Exception):
    """A state holds something that cannot be seen, so it equals no other."""


@dataclass(frozen=True)
class FrameState:
    """All that one frame holds: where it stands, its live variables, and its operand stack."""

    frame: Frame
    index: int
    variables: dict[str, Any]  # the live ones
    waiting: list[Any]
    operands: list[Any]

    def parts(self) -> list[Any]:
        running = self.frame.frame
        contents = tuple(self.variables.items()), tuple(self.waiting), tuple(self.operands)
        return [running.f_code, self.index, id(running.f_globals), *contents]


def mark_as_forwarding(code: types.CodeType) -> None:
    """Its frames only hand their arguments on and the result back, so they hold no state."""
    _FORWARDING[id(code)] = code


def frame_states(
    entry: types.FrameType, continuation: Continuation | None, forwards: Callable[[Any], bool] = lambda callee: False
) -> list[FrameState]:
    """From the caller of `entry` outward. With a `continuation`, that caller is taken to stand where it leads.

    `forwards` tells whether a C function, by which that caller has reached `entry`, keeps nothing of its own.
    """
    states: list[FrameState] = []
    inner = entry
    for running in outward(entry.f_back):
        if id(running.f_code) not in _FORWARDING:
            given = (continuation, forwards) if inner is entry else (None, lambda callee: False)
            states.append(_state_of(running, inner, *given))
        inner = running
    return states


def _state_of(
    running: types.FrameType, inner: types.FrameType, continuation: Continuation | None, forwards: Callable[[Any], bool]
) -> FrameState:
    frame, code = Frame.of(running), running.f_code
    if frame is None:
        why = f"the stack of {code.co_name}" if are_readable() else "on this build of Python, a frame's stack"
        raise HiddenState(f"{why} cannot be read")
    is_done = continuation or (frame.is_calling and forwards(_unwrapped(frame.callee())))
    operands = [] if is_done else _operands_in_use(frame, inner)
    if operands is None:
        raise HiddenState(f"{code.co_name} reaches it through a built-in function that may keep a result of its own")
    live = flow_of(code).live_at(continuation.index) if continuation else flow_of(code).live_after(frame.index)
    if code.co_name == "__init__":  # the class returns the instance, whatever the method still does with it
        live |= {*code.co_varnames[:1]}
    variables = {name: x for name, x in frame.variables().items() if name in live or _is_missed_when_gone(x)}
    if not continuation:
        return FrameState(frame, frame.index, variables, frame.waiting(), operands)
    waiting = [None if at in continuation.iterators and ends_quietly(x) else x for at, x in enumerate(frame.waiting())]
    return FrameState(frame, continuation.index, variables, waiting, [])


def _is_missed_when_gone(value: Any) -> bool:
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _operands_in_use(frame: Frame, inner: types.FrameType) -> list[Any] | None:
    """Those that matter after `inner` returns. None if C code may hold more."""
    name, method = frame.instruction.opname, inner.f_code.co_name
    if name.startswith(_TESTS):
        return frame.operands()
    if name in ("FOR_ITER", "SEND"):
        return frame.operands() if _steps_plainly(frame.operands()[0]) else None
    if name in CALLS:
        return _of_call(frame, inner)
    if name == "CONTAINS_OP":
        return [] if _is_python(type(frame.operands()[1]), "__contains__") else None
    if name in _ON_ATTRIBUTES or method == _METHODS.get(name):
        return []
    if name in ("BINARY_OP", "COMPARE_OP"):  # the other operand may be asked next
        methods = (getattr(type(operand), method, None) for operand in frame.operands())
        return frame.operands() if any(getattr(x, "__code__", None) is inner.f_code for x in methods) else None
    return None


def _steps_plainly(iterator: Any) -> bool:
    if type(iterator) is enumerate:
        return _steps_plainly(next(part for part in gc.get_referents(iterator) if hasattr(part, "__next__")))
    return type(iterator) is types.GeneratorType or _is_python(type(iterator), "__next__")


def _is_python(kind: type, method: str) -> bool:
    return isinstance(getattr(kind, method, None), types.FunctionType)


def _of_call(frame: Frame, inner: types.FrameType) -> list[Any] | None:
    callee = frame.callee()
    if any(callee is function for function in _STATELESS):
        return frame.operands() if frame.has_live_operands else None
    if any(callee is function for function in _STEPPING):
        is_plain = frame.instruction.opname == "CALL" and _steps_plainly(frame.operands()[2])
        return frame.operands() if is_plain else None
    callee = _unwrapped(callee)
    if type(callee) is types.FunctionType or _is_python(type(callee), "__call__"):
        return []
    if issubclass(type(callee), type):
        is_init = _is_python(callee, "__init__") and callee.__init__.__code__ is inner.f_code
        keeps_self = is_init and not flow_of(inner.f_code).is_assigned(inner.f_code.co_varnames[0])
        return [] if keeps_self else None
    return None


def _unwrapped(callee: Any) -> Any:
    while type(callee) in (functools.partial, types.MethodType):
        callee = callee.func if type(callee) is functools.partial else callee.__func__
    return callee
