"""Puts replacements in the place of functions, and takes them out again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stillgraph._base import scoped
from stillgraph._base.errors import UsageError, first_line
from stillgraph._python.callers import mark_as_forwarding
from stillgraph._torch import private
from stillgraph.exporters.from_torch.hooks.registry import Hook


def resolve(entry: Hook) -> tuple[Any, str]:
    """The owner of a hook's target, and its name there."""
    path, _, name = entry.target.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        if not callable(getattr(owner, name)):
            raise TypeError("it cannot be called")
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"The hook {entry.name} has no target {entry.target} ({first_line(error)}). "
            "Correct the path, or remove the hook."
        ) from error
    return owner, name


class Patched(dict[int, Callable[..., Any]]):
    """What has taken the place of each function in C, by its id. Names that were imported before still have that."""


@contextlib.contextmanager
def applied(hooks: Sequence[Hook], is_active: Callable[[], bool]) -> Iterator[Counter[str]]:
    """Patches all targets. Yields how often each one fired."""
    fired: Counter[str] = Counter()
    with contextlib.ExitStack() as undo, scoped.providing({Patched: Patched(scoped.find(Patched) or {})}):
        for entry in hooks:
            _patch(entry, undo, fired, is_active)
        yield fired


def _patch(entry: Hook, undo: contextlib.ExitStack, fired: Counter[str], is_active: Callable[[], bool]) -> None:
    owner, name = resolve(entry)
    found = getattr(owner, name)
    target = getattr(found, "__func__", found)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    swaps_code = isinstance(target, types.FunctionType) and not is_inherited

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if not is_active():
                return original(*args, **kwargs)
            fired[entry.target] += 1
            return entry.replacement(original, *args, **kwargs)

        mark_as_forwarding(dispatch.__code__)
        return dispatch

    if isinstance(found, private.OPERATOR_TYPES):
        private.intercept(found, around, undo)
        return
    dispatch = around(original := _copy(target) if swaps_code else target)
    if swaps_code:  # reaches every alias that was imported before
        if "__signature__" not in vars(target):
            undo.callback(vars(target).pop, "__signature__", None)
            with contextlib.suppress(ValueError):  # it wraps a built-in function
                target.__signature__ = inspect.signature(target)
        undo.callback(setattr, target, "__code__", target.__code__)
        target.__code__ = _trampoline(dispatch, target.__code__)
        return
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(lambda: delattr(owner, name) if name in vars(owner) else None)
    kind = type(inspect.getattr_static(owner, name, None))
    functools.update_wrapper(dispatch, original, updated=())
    scoped.get(Patched)[id(inspect.unwrap(original))] = dispatch
    setattr(owner, name, kind(dispatch) if kind in (staticmethod, classmethod) else dispatch)


def _copy(function: types.FunctionType) -> types.FunctionType:
    parts = (
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy = types.FunctionType(*parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)  # type: ignore[return-value]


def _trampoline(dispatch: Callable[..., Any], like: types.CodeType) -> types.CodeType:
    """Code that calls `dispatch`, and fits a function that has the closure of `like`."""

    def template(*args: Any, **kwargs: Any) -> Any:
        call: Any = "dispatch"
        return call(*args, **kwargs)

    code = template.__code__
    consts = tuple(dispatch if const == "dispatch" else const for const in code.co_consts)
    unused_cells = tuple(f"_{index}" for index in range(len(like.co_freevars)))
    mark_as_forwarding(code := code.replace(co_consts=consts, co_freevars=unused_cells, co_name=like.co_name))
    return code
