"""The time as a model reads it during a capture.

It is the same in every run, so that paths which hold a reading can join. And it hardly moves, so that a time limit
which eager keeps is not passed just because the capture is slower.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stillgraph.exporters.from_torch import tracing

CLOCKS = (time.time, time.monotonic, time.perf_counter, time.process_time)
_TICK = 1e-4  # seconds from one reading to the next, so that a loop which waits for the clock ends


@dataclass
class Clock:
    """Of one capture."""

    on_read: Callable[[], None]
    readings: int = 0  # in this run
    _starts: dict[Callable[[], float], float] = field(default_factory=dict)

    def read(self, real: Callable[[], float]) -> float:
        self.on_read()
        self.readings += 1
        return self._starts.setdefault(real, real()) + self.readings * _TICK


def steadied(real: Callable[[], float]) -> Callable[[], float]:
    @functools.wraps(real)
    def read() -> float:
        run = tracing.active()
        return run.clock.read(real) if run else real()

    return read
