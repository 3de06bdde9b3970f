"""Keeps numbers from the data out of `functools.lru_cache`, which would need a path for each of their values.

The call that hands a cache such a number is edited, so that it goes to `Bypass.call` instead.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._heap.parts import CACHE
from stillgraph._python.editing import with_callee_filtered
from stillgraph._python.frames import Frame
from stillgraph._python.origins import owner
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.control.redirect import edit_running
from stillgraph.exporters.from_torch.control.restarts import Topic

_PASSING_ON = (functools.partial, map, filter, enumerate, zip, tuple)


@dataclass(frozen=True)
class Bypass:
    """Makes the calls of a cache that may have numbers from the data among their arguments."""

    call: Callable[..., Any]  # gets the cache, and then its arguments


def keep_out_of_caches(number: Any) -> None:
    """For a number from the data that is being hashed."""
    frame = Frame.of(entry.caller) if (entry := entries.current()) else None
    if frame is None or not (frame.is_calling or frame.is_iterating) or owner(frame.frame.f_code.co_filename) == "ours":
        return
    callee = frame.callee() if frame.is_calling else None
    if type(getattr(callee, "__func__", callee)) is CACHE:
        edit = functools.partial(with_callee_filtered, call=frame.index, function=_bypassed)
        edit_running(frame.frame.f_code, edit, Topic.CODE, "so that a cache gets no number from the data")
    if isinstance(callee, (FunctionType, MethodType)) or number.plain is not int:
        return
    # A cache files a lone int under itself, and all else under a tuple. So it would miss for a stand-in.
    may_be_alone = type(callee) is not CACHE or frame.may_pass_only(number)
    if may_be_alone and _leads_to_cache(frame.operands() if frame.has_live_operands else [callee]):
        raise Unsupported(
            "A cached function gets an int that depends on the data, in a way that may miss its cache.",
            "Call it directly with that int, or remove the cache.",
        )


def _bypassed(callee: Any) -> Any:
    cache, bound = (callee.__func__, [callee.__self__]) if type(callee) is MethodType else (callee, [])
    bypass = scoped.find(Bypass)
    return functools.partial(bypass.call, cache, *bound) if bypass and type(cache) is CACHE else callee


def _leads_to_cache(values: list[Any], depth: int = 4) -> bool:
    inner = gc.get_referents(*(value for value in values if type(value) in _PASSING_ON))
    return CACHE in map(type, values) or bool(depth and inner and _leads_to_cache(inner, depth - 1))
