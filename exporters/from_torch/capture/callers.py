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
from dataclasses import dataclass
from typing import Any

from stillgraph._torch.frames import outward, owner
from stillgraph.exporters.from_torch.capture.exits import Onward, ends_quietly
from stillgraph.exporters.from_torch.capture.flow import CALLS, flow_of
from stillgraph.exporters.from_torch.capture.stack import Frame

# They keep nothing but their operands while they call back.
_STATELESS = (bool, int, float, len, range, getattr, operator.index, operator.truth, operator.not_)
_STEPPING = (next, any, all)
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Unknown(Exception):
    """A state holds something that cannot be seen, so it equals no other."""


@dataclass(frozen=True)
class Held:
    """What one frame holds."""

    frame: Frame
    place: int
    variables: dict[str, Any]  # the live ones
    waiting: list[Any]
    operands: list[Any]

    def parts(self) -> list[Any]:
        running = self.frame.frame
        contents = tuple(self.variables.items()), tuple(self.waiting), tuple(self.operands)
        return [running.f_code, self.place, id(running.f_globals), *contents]


def held_by_callers(entry: types.FrameType, onward: Onward | None = None) -> list[Held]:
    """From the caller of `entry` outward. With `onward`, that caller is taken to stand where it leads."""
    held: list[Held] = []
    inner = entry
    for running in outward(entry.f_back):
        if not _only_forwards(running):
            held.append(_held(running, inner, onward if inner is entry else None))
        inner = running
    return held


def _held(running: types.FrameType, inner: types.FrameType, onward: Onward | None) -> Held:
    frame, code = Frame.of(running), running.f_code
    if frame is None:
        raise Unknown(f"the stack of {code.co_name} cannot be read")
    operands = [] if onward else _operands_in_use(frame, inner)
    if operands is None:
        raise Unknown(f"{code.co_name} reaches it through a built-in function that may keep a result of its own")
    live = flow_of(code).live_at(onward.place) if onward else flow_of(code).live_after(frame.place)
    if code.co_name == "__init__":  # the class returns the instance, whatever the method still does with it
        live |= {*code.co_varnames[:1]}
    variables = {name: x for name, x in frame.variables().items() if name in live or _is_missed_when_gone(x)}
    if not onward:
        return Held(frame, frame.place, variables, frame.waiting(), operands)
    waiting = [None if at in onward.iterators and ends_quietly(x) else x for at, x in enumerate(frame.waiting())]
    return Held(frame, onward.place, variables, waiting, [])


def _only_forwards(frame: types.FrameType) -> bool:
    return owner(frame.f_code.co_filename) == "ours" and frame.f_code.co_qualname.endswith(
        ("_patch.<locals>.dispatch", "_trampoline.<locals>.template")
    )


def _is_missed_when_gone(value: Any) -> bool:
    return hasattr(type(value), "__del__") or weakref.getweakrefcount(value) > 0


def _operands_in_use(frame: Frame, inner: types.FrameType) -> list[Any] | None:
    """Those that matter after `inner` returns. None if C code may hold more."""
    name, method = frame.step.opname, inner.f_code.co_name
    if name.startswith(_TESTS):
        return frame.operands()
    if name in ("FOR_ITER", "SEND"):
        return frame.operands() if _steps_plainly(frame.operands()[0]) else None
    if name in CALLS:
        return _of_call(frame, inner)
    if name == "CONTAINS_OP":
        return [] if _is_python(type(frame.operands()[1]), "__contains__") else None
    is_direct = name in _ON_ATTRIBUTES or (name in ("BINARY_SUBSCR", "BINARY_OP") and method == "__getitem__")
    return [] if is_direct else None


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
        is_plain = frame.step.opname == "CALL" and _steps_plainly(frame.operands()[2])
        return frame.operands() if is_plain else None
    while type(callee) in (functools.partial, types.MethodType):
        callee = callee.func if type(callee) is functools.partial else callee.__func__
    if type(callee) is types.FunctionType or _is_python(type(callee), "__call__"):
        return []
    if issubclass(type(callee), type):
        is_init = _is_python(callee, "__init__") and callee.__init__.__code__ is inner.f_code
        keeps_self = is_init and not flow_of(inner.f_code).is_assigned(inner.f_code.co_varnames[0])
        return [] if keeps_self else None
    return [] if _is_torchs(callee) and inner.f_code.co_name == "entered" and _is_mode(inner) else None


def _is_mode(entry: types.FrameType) -> bool:
    return bool(entry.f_locals["function"].__name__ == "__torch_function__")


def _is_torchs(callee: Any) -> bool:
    """A function or tensor method in C. Under a mode it only hands its arguments over."""
    holder = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", None)
    module = getattr(callee, "__module__", None) or getattr(holder, "__module__", "")
    return isinstance(callee, (types.BuiltinFunctionType, types.MethodDescriptorType)) and module.startswith("torch")
