"""Hooks for the functions of other libraries, which take arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from stillgraph._base.refusals import Unsupported
from stillgraph._heap.watch import unwatched
from stillgraph._python.callers import mark_as_forwarding
from stillgraph.exporters.from_numpy import converting, unfollowed
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.results import in_new_memory, is_in_order
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.hooks.registry import hook

F = TypeVar("F", bound=Callable[..., Any])


def on_data(target: str) -> Callable[[F], F]:
    """Like `hook`, for the calls that depend on the data. The rule's result gets memory of its own."""

    def register(rule: F) -> F:
        def replacement(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with unwatched():
                has_data = unfollowed.has_data([args, list(kwargs.values())])
            return _followed(target, rule, original, *args, **kwargs) if has_data else original(*args, **kwargs)

        mark_as_forwarding(replacement.__code__)
        hook(target)(functools.wraps(rule)(replacement))
        return rule

    return register


@entries.entry
def _followed(target: str, rule: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = list(converting.leaves([args, list(kwargs.values())]))
    if any(type(value) is unfollowed.Unfollowed for value in given):
        return unfollowed.skipped(original, args, kwargs, is_array=rule is not fromarray)
    try:
        with unwatched(), np.errstate(all="ignore"):
            try:
                inspect.signature(rule).bind(original, *args, **kwargs)
            except TypeError as error:
                raise Unsupported(f"{target} is not followed with these arguments ({error}).") from None
            return in_new_memory(rule(original, *args, **kwargs), all(map(is_in_order, given)) or "cv2" in target)
    except Unsupported as refusal:
        refusal.target = target
        raise
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        entries.mark_unconfirmed(error)
        raise


@hook("torch.from_numpy")
def from_numpy(original: Any, array: Any, /) -> Any:
    """A tensor that shares the array's memory."""
    if type(array) is unfollowed.Unfollowed:
        array.refuse()
    return array.for_torch() if type(array) is Array else original(array)


@on_data("PIL.Image.fromarray")
def fromarray(original: Any, obj: Any, mode: Any = None) -> Any:
    """An image that may be kept or saved, and on which no result may depend."""
    return unfollowed.skipped(original, (obj,), {}, is_array=False)
