"""`functools.lru_cache` files a lone `int` under itself, and anything else under a tuple.

It would thus miss for a stand-in where eager hits. So such a call is rewritten to pass the plain number.
"""

from __future__ import annotations

import functools
import gc
import operator
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

from stillgraph._base.refusals import Unsupported
from stillgraph._heap.parts import CACHE
from stillgraph._python.editing import with_last_argument_filtered
from stillgraph._python.frames import Frame
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.redirect import edit_running
from stillgraph.exporters.from_torch.control.restarts import Topic

_PASSING_ON = (functools.partial, map, filter, enumerate, zip, tuple)


def keep_out_of_caches(number: Any) -> None:
    """For an int from the data that is being hashed."""
    frame = Frame.of(entry.caller) if (entry := entries.current()) else None
    if frame is None or not (frame.is_calling or frame.is_iterating):
        return
    callee = frame.callee() if frame.is_calling else None
    if isinstance(callee, (FunctionType, MethodType)) or (type(callee) is CACHE and not frame.may_pass_only(number)):
        return
    if type(callee) is CACHE and frame.is_calling_plainly:
        to_plain = functools.partial(_plain, type(number))
        edit = functools.partial(with_last_argument_filtered, call=frame.index, function=to_plain)
        edit_running(frame.frame.f_code, edit, Topic.CODE, "so that a cache gets a plain int")
    if _leads_to_cache(frame.operands() if frame.has_live_operands else [callee]):
        raise Unsupported(
            "A cached function gets an int that depends on the data, in a way that may miss its cache.",
            "Call it directly with that int, or remove the cache.",
        )


def _plain(kind: type[SupportsIndex], value: Any) -> Any:
    return operator.index(value) if type(value) is kind else value


def _leads_to_cache(values: list[Any], depth: int = 4) -> bool:
    inner = gc.get_referents(*(value for value in values if type(value) in _PASSING_ON))
    return CACHE in map(type, values) or bool(depth and inner and _leads_to_cache(inner, depth - 1))
