"""How long a file takes, as a whole and by the user's line. Needs no torch."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from stillgraph._onnx.files import read_model
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.placement import line_named_in, lines_of
from stillgraph._runtime.providers import Session, Tuning

LONG_RUN = 0.5  # seconds; beside such a run, what a first one has to set up hardly counts
_RUNS = 3
_KERNEL = "_kernel_time"
NO_LINE = "(no line)"


def fastest(run: Callable[[], object]) -> float:
    """The seconds of the best of a few runs."""
    times: list[float] = []
    while len(times) < _RUNS and sum(times) < LONG_RUN:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class LineTime:
    """What the nodes of one line take. In a file that names no lines, each operator is one."""

    line: str
    seconds: float
    share: float
    operators: list[str]  # the slowest first


def times_by_line(path: Path, feed_for: Callable[[Session], Feed], provider: str = "cpu") -> list[LineTime]:
    """From onnxruntime's profiler, the slowest first."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(path, provider, tuning=Tuning.profiling(folder))
        feed = feed_for(session)
        fastest(lambda: session.run(feed))
        events = json.loads(session.end_profiling().read_bytes())
    runs = defaultdict[tuple[str, str], list[float]](list)
    for event in (x for x in events if x["cat"] == "Node" and x["name"].endswith(_KERNEL)):
        runs[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
    return _by_line({node: statistics.median_low(times) for node, times in runs.items()}, lines_of(read_model(path)))


def _by_line(seconds: Mapping[tuple[str, str], float], lines: Mapping[str, str]) -> list[LineTime]:
    found = defaultdict[str, Counter[str]](Counter)
    line = NO_LINE
    for (name, operator), taken in seconds.items():
        # A node that onnxruntime has made goes with the one that ran before.
        line = (line_named_in(name, lines) or line) if lines else operator
        found[line][operator] += taken  # type: ignore[assignment]
    total = sum(seconds.values()) or 1
    times = [
        LineTime(line, x.total(), x.total() / total, [op for op, _ in x.most_common()]) for line, x in found.items()
    ]
    return sorted(times, key=lambda line: -line.seconds)
