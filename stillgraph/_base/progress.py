"""How far an export has got: it tells the user, and keeps to the budget of time."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from stillgraph._base.refusals import Refused

_QUIET_SECONDS = 10.0


class OutOfTime(Refused):
    """The export has used up `max_seconds`."""


class Progress:
    """Prints a line to stderr whenever the export has been silent for ten seconds."""

    def __init__(self, max_seconds: float, tells_each_stage: bool = False) -> None:
        self._max_seconds, self._tells_each_stage = max_seconds, tells_each_stage
        self._started = self._told = time.monotonic()
        self._stream, self._stage = sys.stderr, "start"  # the model may redirect it
        self.detail: Callable[[], str] = str  # of the present stage; it is called in another thread

    def enter(self, stage: str) -> None:
        self.check()
        self.tell_of(stage)

    def tell_of(self, stage: str) -> None:
        """For a stage that the budget does not stop."""
        self._stage, self.detail = stage, str
        if self._tells_each_stage:
            self._tell()

    def check(self) -> None:
        if time.monotonic() - self._started > self._max_seconds:
            raise OutOfTime(
                f'The export has used up its {self._max_seconds:g} seconds, at the stage "{self._stage}".',
                "Give it more with max_seconds (--max-seconds).",
            )

    @contextlib.contextmanager
    def telling(self) -> Iterator[None]:
        """In a thread of its own, since one stage may spend minutes in a library."""
        is_done = threading.Event()

        def keep_telling() -> None:
            while not is_done.wait(_QUIET_SECONDS / 10):
                if time.monotonic() - self._told >= _QUIET_SECONDS:
                    self._tell()

        thread = threading.Thread(target=keep_telling, name="stillgraph progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def _tell(self) -> None:
        self._told = time.monotonic()
        text = ": ".join(filter(None, [self._stage, self.detail()]))
        sender = "" if self._tells_each_stage else "stillgraph "
        print(f"{sender}[{self._told - self._started:5.1f} s] {text}", file=self._stream, flush=True)
