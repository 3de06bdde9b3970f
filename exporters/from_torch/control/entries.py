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

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._base.errors import first_line
from stillgraph._base.refusals import Unsupported
from stillgraph._heap.parts import StandInClass, by_class
from stillgraph._python.callers import FrameState, frame_states
from stillgraph._python.exits import Continuation
from stillgraph._python.origins import current_line, is_our_class, line_of
from stillgraph._torch.private import OPERATOR_TYPES
from stillgraph.exporters.from_torch.control.restarts import Abandoned

F = TypeVar("F", bound=Callable[..., Any])
_TORCH = ("torch", "torchvision")


class Retry(BaseException):
    """The stand-ins have new values."""


@dataclass
class Entry:
    """One call of ours that the model waits for."""

    frame: FrameType
    call: tuple[Any, ...]
    effects: int  # as many as the run had had at its start
    has_met: bool = False
    questions: int = 0

    @property
    def caller(self) -> FrameType:
        assert self.frame.f_back
        return self.frame.f_back

    def frame_states(self, continuation: Continuation | None) -> list[FrameState]:
        return frame_states(self.frame, continuation, _FORWARDERS.get(self.call[0].__name__, lambda callee: False))


def _is_torchs(callee: Any) -> bool:
    """Whether it is a function or tensor method in C. Under a mode it only hands its arguments over."""
    holder = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", None)
    module = getattr(callee, "__module__", None) or getattr(holder, "__module__", "")
    return isinstance(callee, (BuiltinFunctionType, MethodDescriptorType)) and module.partition(".")[0] in _TORCH


# By the entry's name: the functions in C that only hand their arguments over to it.
_FORWARDERS: dict[str, Callable[[Any], bool]] = {
    "__torch_function__": _is_torchs,
    "__array_function__": lambda callee: type(callee) is type(np.sum),
    "__array_ufunc__": lambda callee: type(callee) is np.ufunc,
}


@dataclass
class Entries:
    """The entry in progress in one run, and the signals that the model may have swallowed."""

    on_enter: Callable[[], int]  # gives the number of effects so far
    on_answer: Callable[[Entry, bool], None]  # after a truth test that was one question
    current: Entry | None = None
    refusal: Unsupported | None = None  # kept, in case the model or a C function swallows it
    abandoned: Abandoned | None = None  # likewise
    caught: Exception | None = None  # one that a stand-in caused, and that reached a handler of the model
    notes: dict[str, Any] = field(default_factory=dict)  # that one entry leaves for later ones; part of a state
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


def current() -> Entry | None:
    entries = scoped.find(Entries)
    return entries.current if entries else None


def is_void() -> bool:
    """Whether the run has gone on after a signal that ends it."""
    entries = scoped.find(Entries)
    return entries is not None and bool(entries.abandoned or entries.refusal)


def notes() -> dict[str, Any]:
    return scoped.get(Entries).notes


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
    is_ours = isinstance(kind, StandInClass) or is_our_class(kind)
    return kind in plain or issubclass(kind, native) or is_ours


def entry(function: F) -> F:
    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        entries = scoped.find(Entries)
        if entries is None or entries.current:
            return function(*args, **kwargs)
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
        if entries := scoped.find(Entries):
            entries.keep(signal)
        raise


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """For an attempt of our own, after whose refusal another is made."""
    entries = scoped.find(Entries)
    before = entries.refusal if entries else None
    try:
        yield
    finally:
        if entries:
            entries.refusal = before


def has_redirected_output() -> bool:
    """Then the model may read back what it prints."""
    entries = scoped.find(Entries)
    return entries is not None and entries.streams != (sys.stdout, sys.stderr)


def note_caught(error: Exception) -> None:
    entries = scoped.find(Entries)
    if entries is not None:
        entries.caught = entries.caught or error


def mark_unconfirmed(error: Exception) -> None:
    """We raise it where eager raises too, but perhaps another kind."""
    vars(error)["unconfirmed by eager"] = True


def is_unconfirmed(error: Exception) -> bool:
    return "unconfirmed by eager" in vars(error)
