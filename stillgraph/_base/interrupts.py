"""Keeps Ctrl-C and other signals out of the steps that set something up or undo it."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_UNINTERRUPTED = ("__enter__", "__exit__", "enter_context")
_RETRY_SECONDS, _MOST_SECONDS = 0.002, 5.0


class _Deferral:
    """The handler of one signal. Python's own would raise in `__exit__` too, and leave a block half undone."""

    def __init__(self, number: int, outermost: set[FrameType]) -> None:
        self._number, self._outermost, self.handler = number, outermost, signal.getsignal(number)
        self._timer: threading.Timer | None = None
        self._since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._since = self._since or time.monotonic()
        if self._is_in_a_step(frame) and time.monotonic() - self._since < _MOST_SECONDS:
            self._timer = threading.Timer(_RETRY_SECONDS, signal.raise_signal, [number])
            self._timer.start()
            return
        self._since = None
        handler: Any = self.handler
        handler(number, frame)

    def _is_in_a_step(self, frame: FrameType | None) -> bool:
        while frame is not None and frame not in self._outermost:
            if frame.f_code.co_name in _UNINTERRUPTED:
                return True
            frame = frame.f_back
        return False

    def settle(self) -> bool:
        """Tells whether the signal still waits."""
        while self._timer:
            timer, self._timer = self._timer, None
            timer.cancel()
            timer.join()
        return self._since is not None


@contextlib.contextmanager
def between_steps() -> Iterator[None]:
    """Inside, a signal's handler waits until no `with` block is being entered or left."""
    outermost, frame = set[FrameType](), sys._getframe(2)
    while frame.f_back is not None:
        outermost.add(frame := frame.f_back)
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    deferrals = {x: _Deferral(x, outermost) for x in _SIGNALS if is_main and callable(signal.getsignal(x))}
    try:
        for number, deferral in deferrals.items():
            signal.signal(number, deferral)
        yield
    finally:
        waiting = [number for number, deferral in deferrals.items() if deferral.settle()]
        for number, deferral in deferrals.items():
            if id(signal.getsignal(number)) == id(deferral):  # else the model has set its own
                signal.signal(number, deferral.handler)
        for number in waiting:
            signal.raise_signal(number)
