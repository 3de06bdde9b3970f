"""Lets `len`, `int`, `float`, `min`, `max` and `math` return numbers that depend on the data.

Python insists that these give plain numbers. Patching `builtins` would break `type(x) is int` and
reach all threads, so only the calls inside a function that needs it are pointed elsewhere, and
the capture starts again. On plain values the replacements do what the originals do.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import gc
import sys
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stillgraph.exporters._capture.frames import model_frames


class Restart(BaseException):
    """A function was redirected while it ran."""


@dataclass
class _Redirects:
    replacements: Mapping[int, Any]  # by the id of the original
    undo: contextlib.ExitStack
    tried: set[CodeType] = field(default_factory=set)


_REDIRECTS: ContextVar[_Redirects] = ContextVar("stillgraph redirects")


@contextlib.contextmanager
def redirecting(replacements: Mapping[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        by_id = {id(original): replacement for original, replacement in replacements.items()}
        undo.callback(_REDIRECTS.reset, _REDIRECTS.set(_Redirects(by_id, undo)))
        yield


def request(names: Collection[str] = ()) -> None:
    """Restarts the capture if the running function has calls to redirect (one of `names`, if given)."""
    state, frames = _REDIRECTS.get(), list(model_frames())
    code = frames[0].f_code if frames else None
    if code is None or code in state.tried or (names and not set(names) & set(code.co_names)):
        return
    state.tried.add(code)
    if _redirected(code, frames[0].f_globals, state) == code:
        return
    # A comprehension or inner function is made anew from the code of the function around it.
    codes = {frame.f_code for frame in frames if code in _with_inner(frame.f_code)}
    for function in gc.get_referrers(*codes):
        if type(function) is FunctionType and function.__code__ in codes:
            state.undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _redirected(function.__code__, function.__globals__, state)
            state.tried.update(_with_inner(function.__code__))
    raise Restart


def _with_inner(code: CodeType) -> list[CodeType]:
    return [code, *(c for const in code.co_consts if isinstance(const, CodeType) for c in _with_inner(const))]


def _redirected(code: CodeType, namespace: dict[str, Any], state: _Redirects) -> CodeType:
    consts = [_redirected(c, namespace, state) if isinstance(c, CodeType) else c for c in code.co_consts]
    raw, steps = bytearray(code.co_code), list(dis.get_instructions(code))
    for before, step, after in zip([steps[0], *steps], steps, steps[1:], strict=False):
        if step.opname != "LOAD_GLOBAL":
            continue
        original = namespace.get(step.argval, getattr(builtins, step.argval, None))
        is_called = bool((step.arg or 0) & 1)
        if id(original) not in state.replacements or not (is_called or isinstance(original, ModuleType)):
            continue
        load = [("EXTENDED_ARG", len(consts) >> 8), ("LOAD_CONST", len(consts) & 255)]
        null = [("PUSH_NULL", 0)] * is_called
        new = load + null if sys.version_info >= (3, 13) else null + load
        start = before.offset if before.opname == "EXTENDED_ARG" else step.offset
        new += [("NOP", 0)] * ((after.offset - start) // 2 - len(new))  # over the inline caches
        raw[start : after.offset] = bytes(byte for name, arg in new for byte in (dis.opmap[name], arg))
        consts.append(state.replacements[id(original)])
    return code.replace(co_code=bytes(raw), co_consts=tuple(consts))
