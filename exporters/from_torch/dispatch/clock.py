"""The time as a model reads it during a capture.

It is a number that no file has, so a model whose result depends on it is refused. Only a question about the time that
has passed within the call gets an answer. The clock hardly moves, so that a time limit which eager keeps is not passed
just because the capture is slower.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph._python.origins import current_line, owner
from stillgraph._python.texts import is_in_logging
from stillgraph.exporters.from_torch.control import entries, text
from stillgraph.exporters.from_torch.dispatch.assumptions import FunctionsOf
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.lowering import oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make, order
from stillgraph.rewrites.ir.program import Program

_NAMES = [f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
CLOCKS = [getattr(time, name) for name in _NAMES]
_CALENDARS = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today", "localtime", "gmtime", "strftime"}
_DRAW = 1 << 39  # past all of torch's
_TICK = 1e-4  # seconds from one reading to the next, so that a loop which waits for the clock ends
_STARTS = (0.0, 0.61, 1.37, 7.83, 4567.29, 86_399.11, 1_234_567.47, 1.8e9 + 0.93, 4e9 + 31.19)


def _start() -> Node:
    return make(prims.NOISE, [], (), torch.float64, draw=_DRAW, distribution="uniform")


def _refusal(line: SourceLine) -> Refused:
    return Refused(
        "The model's result may depend on this reading of a clock, and a file has no clock.",
        "Pass the time as an input. A reading of time.time() may still be logged, or limit the time of one call.",
        line,
    )


class Clock:
    """The clock that the model reads in all runs of one capture."""

    def __init__(self, batch_size: Node | None = None) -> None:
        self.readings = 0  # in this run
        self._fixed = {} if batch_size is None else {batch_size: 2}  # a time limit may grow with the batch
        self._unfollowed: SourceLine | None = None
        self._functions: FunctionsOf | None = None
        self._plain_starts: dict[Callable[[], float], float] = {}

    def begin_run(self) -> None:
        self.readings, self._unfollowed = 0, None

    def read(self, real: Callable[[], float], is_for_a_log: bool) -> Any:
        self.readings += 1
        unit = 10**9 if real.__name__.endswith("_ns") else 1
        if is_for_a_log:
            start = self._plain_starts.setdefault(real, real())
            return start + type(start)(self.readings * _TICK * unit)
        with oracle.building():
            self._functions = self._functions or FunctionsOf(_start(), self._fixed)
            now = ops.mul(ops.add(_start(), self.readings * _TICK), unit)
            return numbers.number_of(now if unit == 1 else ops.cast(now, torch.int64))

    def value_of(self, node: Node) -> int | None:
        """Of a question whose answer is the same at whatever time the call begins."""
        if self._functions is None or node.dtype != torch.bool or node not in self._functions:
            return None
        answer, *others = {*self._functions.values(node, _STARTS)}
        return None if others or answer is None else int(answer)

    def on_native_call(self, frame: FrameType, function: Any) -> None:
        """No stand-in takes the place of a date, or of a reading by way of a variable that holds the function."""
        is_clock = function.__module__ in ("time", None) and function.__qualname__ in (*_NAMES, *_CALENDARS)
        if is_clock and owner(frame.f_code.co_filename) in ("user", "package") and not is_in_logging(frame):
            self._unfollowed = self._unfollowed or (
                None if text.is_logged_from(frame, is_native=True) else current_line()
            )

    def check(self) -> None:
        if self._unfollowed:
            raise _refusal(self._unfollowed)


def refuse_readings(program: Program) -> None:
    for node in order(program.roots):
        if any(x.op is prims.NOISE and x.attrs["draw"] == _DRAW for x in node.inputs):
            raise _refusal(node.line)


def steadied(real: Callable[[], float]) -> Callable[[], Any]:
    @functools.wraps(real)
    def read() -> Any:
        clock = scoped.find(Clock)
        return entries.entry(clock.read)(real, is_in_logging(sys._getframe(1))) if clock else real()

    return read
