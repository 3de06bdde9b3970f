"""Iterators that outlive a call. No file can carry one, and Python can wind only some of them back."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from typing import Any

from stillgraph._base.refusals import Refused

Rewind = Callable[[], Any]  # gives the iterator as it was, or another in its place

_OVER_SEQUENCES = {type(iter(kind(size))) for kind, size in ((list, ()), (tuple, ()), (range, 0))}


def rewinder_of(iterator: Any) -> Rewind | None:
    if type(iterator) is itertools.count:
        try:
            arguments = ast.literal_eval(f"{repr(iterator).removeprefix('count')[:-1]},)")
        except ValueError:  # it counts in fractions or decimals
            return None
        return lambda: itertools.count(*arguments)
    if type(iterator) not in _OVER_SEQUENCES:
        return None
    _, (items,), *place = iterator.__reduce__()

    def rewind() -> Any:
        again: Any = iter(items)
        again.__setstate__(place[0] if place and place[0] else 0)
        return again

    return rewind


def refusal(path: str, kind: type) -> Refused:
    return Refused(
        f"The model takes items from {path.rstrip('.')}, a {kind.__name__} that outlives the call. "
        "A file cannot carry an iterator from one call to the next.",
        "Keep its place in an int, as in `self.next_id += 1`, or pass its items as inputs.",
    )
