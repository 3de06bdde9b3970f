"""What one capture has learnt about resuming: which functions have stops, and where it pays."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from types import CodeType

from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.capture.comparisons import with_tests_apart
from stillgraph.exporters.from_torch.capture.points import Fork, Point
from stillgraph.exporters.from_torch.capture.redirect import Restart, may_be_edited
from stillgraph.exporters.from_torch.capture.resuming.checkpoints import sees_lifetimes
from stillgraph.exporters.from_torch.capture.resuming.stops import Stop, can_have_stops, stops_of, with_stops
from stillgraph.exporters.from_torch.capture.trail import Trail

_PLAIN_RUNS = 6  # a model that needs no more keeps its code
_LONG_PATH = 40  # points; then it gets a third of those runs
_MOST_FUNCTIONS = 32  # each starts the capture again
_MOST_FAILURES = 3  # of one function
_MOST_PARTINGS = 16  # of one function, in one exploration
_RETRACINGS_PER_RUN = 8  # of those that `max_paths` allows


@dataclass
class Resumption:
    is_allowed: bool = True
    tried: dict[int, CodeType] = field(default_factory=dict)  # code that was to get stops, by its id
    failures: Counter[int] = field(default_factory=Counter)  # by the id of the code
    bases: set[Stop] = field(default_factory=set)  # stops from which a frame retraces its steps
    landmarks: set[Stop] = field(default_factory=set)  # bases at which all paths meet
    partings: Counter[int] = field(default_factory=Counter)  # sides that met and could not join, by the id of the code
    retracings_left: int = 0

    def start(self, max_paths: int) -> None:
        """Before each exploration."""
        self.partings.clear()
        self.retracings_left = _RETRACINGS_PER_RUN * max_paths

    def give_up(self) -> bool:
        """Tells whether that changes anything."""
        was_used = self.is_allowed and bool(self.tried)
        self.is_allowed &= not was_used
        return was_used

    def allows(self, code: CodeType, trail: Trail) -> bool:
        """Whether this code may jump. Where it is time that it got stops, the capture starts again."""
        run = tracing.required()
        if not (trail.guide.may_resume and self.is_allowed) or sees_lifetimes(run.tracer.heap):
            return False
        if stops_of(code):
            return self.failures[id(code)] < _MOST_FAILURES
        if self._is_worth_stops(trail) and id(code) not in self.tried and may_be_edited(code):
            self.tried[id(code)] = code
            if can_have_stops(code):
                run.redirector.replace_running(code, with_stops(with_tests_apart(code)))
                raise Restart
        return False

    def _is_worth_stops(self, trail: Trail) -> bool:
        plain_runs = _PLAIN_RUNS // 3 if self.tried or trail.point.depth > _LONG_PATH else _PLAIN_RUNS
        return trail.guide.runs >= plain_runs and len(self.tried) < _MOST_FUNCTIONS

    def add_base(self, stop: Stop, open_point: Point) -> None:
        """Where no paths can meet at the fork itself, those that were run so far have nothing to be joined at."""
        self.bases.add(stop)
        if isinstance(open_point, Fork) and open_point.obstacle and stop not in self.landmarks:
            self.landmarks.add(stop)
            raise Restart

    def is_base(self, stop: Stop, code: CodeType) -> bool:
        """To retrace only adds work where the sides do not join afterwards."""
        return stop in self.bases and self.retracings_left > 0 and self.partings[id(code)] < _MOST_PARTINGS
