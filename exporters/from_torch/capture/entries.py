"""The calls by which a model enters the capture: torch's functions, and the methods of the stand-ins.

Paths join at the start of such a call, since all that our own frames compute is from the values before the join.
When a join is found further in, the call is made again.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, EllipsisType, FrameType, MethodDescriptorType, MethodWrapperType, NoneType
from typing import Any, TypeVar, cast

import torch

from stillgraph._base.errors import first_line
from stillgraph._base.refusals import Unsupported
from stillgraph._torch.frames import current_line, line_of
from stillgraph._torch.private import OPERATOR_TYPES
from stillgraph._torch.state.parts import by_class
from stillgraph.exporters.from_torch import tracing

F = TypeVar("F", bound=Callable[..., Any])


class Retry(BaseException):
    """The stand-ins have new values."""


class Abandoned(BaseException):
    """The run must not go on."""


@dataclass
class Entry:
    frame: FrameType
    call: tuple[Any, ...]
    effects: int  # as many as the run had had at its start
    has_met: bool = False
    questions: int = 0


@dataclass
class Entries:
    """Of one run."""

    on_enter: Callable[[], int]  # gives the number of effects so far
    on_answer: Callable[[Entry, bool], None]  # after a truth test that was one question
    current: Entry | None = None
    refusal: Unsupported | None = None  # kept, in case the model or a C function swallows it
    abandoned: Abandoned | None = None  # likewise
    caught: Exception | None = None  # one that a stand-in caused, and that reached a handler of the model
    streams: tuple[object, object] = field(default_factory=lambda: (sys.stdout, sys.stderr))

    def keep(self, signal: Unsupported | Abandoned) -> None:
        if isinstance(signal, Abandoned):
            self.abandoned = self.abandoned or signal
        else:
            signal.line = signal.line or current_line()
            self.refusal = self.refusal or signal

    def check(self) -> None:
        """If the model goes on after any of these, it runs what eager does not."""
        if self.abandoned:
            raise self.abandoned
        if self.refusal:
            raise self.refusal
        if self.caught:
            raise Unsupported(
                f"The model catches an error that eager may not raise in this form ({first_line(self.caught)}).",
                "Test for the case with `if`, or replace the function with a hook.",
                line_of(self.caught),
            )


def _entries() -> Entries | None:
    run = tracing.active()
    return run.entries if run else None


def _may_run_model_code(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind in (tuple, list, dict, torch.Size):
            if _may_run_model_code(value.values() if kind is dict else value):
                return True
        elif kind is slice:
            if _may_run_model_code((value.start, value.stop, value.step)):
                return True
        elif not _is_never_the_models(kind):
            return True
    return False


@by_class
def _is_never_the_models(kind: type) -> bool:
    plain = (int, float, bool, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.Tensor, torch.nn.Parameter)
    native = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, *OPERATOR_TYPES)
    is_ours = any(str(owner.__module__).startswith("stillgraph.") for owner in (kind, type(kind)))
    return kind in plain or issubclass(kind, native) or is_ours


def entry(function: F) -> F:
    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        run = tracing.active()
        if run is None or run.entries.current:
            return function(*args, **kwargs)
        entries = run.entries
        watcher = sys.getprofile()
        sys.setprofile(None)  # watching slows every step down, ours too
        try:
            entries.current = Entry(sys._getframe(), (function, args, kwargs), entries.on_enter())
            if _may_run_model_code((*args, *kwargs.values())):
                sys.setprofile(watcher)
            while True:
                try:
                    result = function(*args, **kwargs)
                except Retry:
                    continue
                if entries.current.questions == 1 and function.__name__ == "__bool__":
                    entries.on_answer(entries.current, result)
                return result
        except (Unsupported, Abandoned) as signal:
            entries.keep(signal)
            raise
        finally:
            entries.current = None
            sys.setprofile(watcher)

    return cast(F, entered)


@contextlib.contextmanager
def keeping_refusal() -> Iterator[None]:
    """For an operator that reaches us by no entry, as from TorchScript."""
    try:
        yield
    except (Unsupported, Abandoned) as signal:
        if entries := _entries():
            entries.keep(signal)
        raise


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """For an attempt of our own, after whose refusal another is made."""
    entries = _entries()
    before = entries.refusal if entries else None
    try:
        yield
    finally:
        if entries:
            entries.refusal = before


def has_redirected_output() -> bool:
    """Then the model may read back what it prints."""
    entries = _entries()
    return entries is not None and entries.streams != (sys.stdout, sys.stderr)


def note_caught(error: Exception) -> None:
    entries = _entries()
    if entries is not None:
        entries.caught = entries.caught or error


def mark_unconfirmed(error: Exception) -> None:
    """We raise it where eager raises too, but perhaps another kind."""
    vars(error)["unconfirmed by eager"] = True


def is_unconfirmed(error: Exception) -> bool:
    return "unconfirmed by eager" in vars(error)
