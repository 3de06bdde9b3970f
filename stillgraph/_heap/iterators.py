"""Iterators that outlive a call. No file can carry one, and Python can wind only some of them back."""

from __future__ import annotations

import ast
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from stillgraph._base.refusals import Refused

Rewind = Callable[[], Any]  # gives the iterator as it was, or another in its place


def rewinder_of(iterator: Any) -> Rewind | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # itertools loses its pickling in Python 3.14
            spare = _copied(iterator)
    except (TypeError, ValueError):  # a generator, or a count in fractions
        return None
    return lambda: spare


def _copied(value: Any, copies_lists: bool = False) -> Any:
    """With the iterators inside it, and the same items."""
    if type(value) is tuple or (type(value) is list and copies_lists):
        return type(value)(_copied(part, copies_lists) for part in value)
    if type(value) is itertools.count:
        return itertools.count(*ast.literal_eval(f"{repr(value).removeprefix('count')[:-1]},)"))
    if not hasattr(type(value), "__next__"):
        return value
    make, arguments, *state = value.__reduce__()
    again = make(*_copied(arguments))
    if state and state[0] is not None:
        again.__setstate__(_copied(state[0], copies_lists=True))
    return again


def refusal(path: str, kind: type) -> Refused:
    return Refused(
        f"The model takes items from {path.rstrip('.')}, a {kind.__name__} that outlives the call. "
        "A file cannot carry an iterator from one call to the next.",
        "Keep its place in an int, as in `self.next_id += 1`, or pass its items as inputs.",
    )
