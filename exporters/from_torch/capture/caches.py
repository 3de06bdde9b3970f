"""`functools.lru_cache` files a lone `int` under itself, and anything else under a tuple.

It would thus miss for a stand-in where eager hits. So such a call is rewritten to pass the plain number.
"""

from __future__ import annotations

import functools
import gc
import operator
from types import CodeType, FunctionType, MethodType
from typing import Any, SupportsIndex

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.state.parts import CACHE
from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.capture.editing import edited
from stillgraph.exporters.from_torch.capture.flow import CALLS, flow_of
from stillgraph.exporters.from_torch.capture.redirect import Filter, edit_running, filtered
from stillgraph.exporters.from_torch.capture.stack import Frame

_PASSING_ON = (functools.partial, map, filter, enumerate, zip, tuple)


def keep_out_of_caches(number: Any) -> None:
    """For an int from the data that is being hashed."""
    run = tracing.active()
    caller = run.entries.current.frame.f_back if run and run.entries.current else None
    frame = Frame.of(caller) if caller else None
    if frame is None or frame.step.opname not in (*CALLS, "FOR_ITER"):
        return
    callee = frame.callee() if frame.step.opname in CALLS else None
    if isinstance(callee, (FunctionType, MethodType)) or (type(callee) is CACHE and _passes_more(frame, number)):
        return
    if type(callee) is CACHE and frame.step.opname == "CALL":
        start = _start_of_call(frame)
        edit_running(frame.frame.f_code, lambda code: _with_plain_argument(code, start, type(number)))
    if _leads_to_cache(frame.operands() if frame.has_live_operands else [callee]):
        raise Unsupported(
            "A cached function gets an int that depends on the data, in a way that may miss its cache.",
            "Call it directly with that int, or remove the cache.",
        )


def _start_of_call(frame: Frame) -> int:
    return frame.place - (flow_of(frame.frame.f_code).steps[frame.place - 1].opname == "PRECALL")


def _passes_more(frame: Frame, number: Any) -> bool:
    """Than this number alone, and by position."""
    if frame.step.opname == "CALL_FUNCTION_EX":
        arguments = frame.operands()[2] if frame.has_live_operands else None
        return type(arguments) is tuple and (len(arguments) != 1 or arguments[0] is not number)
    before = flow_of(frame.frame.f_code).steps[_start_of_call(frame) - 1]
    return frame.step.arg != 1 or frame.operands()[-1] is not number or before.opname == "KW_NAMES"


def _with_plain_argument(code: CodeType, start: int, kind: type[SupportsIndex]) -> CodeType:
    to_plain = filtered(Filter(lambda value: operator.index(value) if type(value) is kind else value))
    return edited(code, lambda place, step: [*to_plain, step] if place == start else [step]).to_code()


def _leads_to_cache(values: list[Any], depth: int = 4) -> bool:
    inner = gc.get_referents(*(value for value in values if type(value) in _PASSING_ON))
    return CACHE in map(type, values) or bool(depth and inner and _leads_to_cache(inner, depth - 1))
