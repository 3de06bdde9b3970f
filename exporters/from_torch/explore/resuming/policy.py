"""What one capture has learnt about resuming: which functions have stops, and where it pays."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from types import CodeType

from stillgraph._base import scoped
from stillgraph._python.editing import with_tests_apart
from stillgraph._python.jumps import Stop, can_have_stops, stops_of, with_stops
from stillgraph.exporters.from_torch.control.redirect import edit_all, may_be_edited
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.from_torch.dispatch.tracer import Tracer
from stillgraph.exporters.from_torch.explore.cursor import Cursor
from stillgraph.exporters.from_torch.explore.points import Fork, Point
from stillgraph.exporters.from_torch.explore.resuming.checkpoints import sees_lifetimes

_PLAIN_RUNS = 6  # a model that needs no more keeps its code
_LONG_PATH = 40  # points; then it gets a third of those runs
_MOST_FAILURES = 3  # of one function
_MOST_PARTINGS = 16  # of one function, in one exploration
_RETRACINGS_PER_RUN = 8  # of those that `max_paths` allows


@dataclass
class ResumePolicy:
    """The functions and stops at which resuming pays, as far as one capture knows."""

    stop_class: type[Stop]
    is_allowed: bool = True
    tried: dict[int, CodeType] = field(default_factory=dict)  # code that was to get stops, by its id
    failures: Counter[int] = field(default_factory=Counter)  # by the id of the code
    bases: set[Stop] = field(default_factory=set)  # stops from which a frame retraces its steps
    landmarks: set[Stop] = field(default_factory=set)  # bases at which all paths meet
    partings: Counter[int] = field(default_factory=Counter)  # sides that met and could not join, by the id of the code
    retracings_left: int = 0
    _branching: dict[int, CodeType] = field(default_factory=dict)  # code without stops that has branched, by its id

    def begin_exploration(self, max_paths: int) -> None:
        self.partings.clear()
        self.retracings_left = _RETRACINGS_PER_RUN * max_paths

    def give_up(self) -> bool:
        """Tells whether that changes anything."""
        was_used = self.is_allowed and bool(self.tried)
        self.is_allowed &= not was_used
        return was_used

    def allows(self, code: CodeType, cursor: Cursor) -> bool:
        """Whether this code may jump. Where it is time that it got stops, the capture starts again."""
        if not self.is_allowed or sees_lifetimes(scoped.get(Tracer).heap):
            return False
        if stops_of(code):
            return cursor.guide.may_resume and self.failures[id(code)] < _MOST_FAILURES
        if id(code) not in self.tried and may_be_edited(code):
            self._branching[id(code)] = code
            if cursor.guide.may_resume and self._is_worth_stops(cursor):
                self._give_stops()
        return False

    def _give_stops(self) -> None:
        """To all functions that have branched so far, since each restart repeats all runs."""
        codes, self._branching = self._branching, {}
        self.tried |= codes
        purpose = "so that one run can take both sides of its branches"
        edit_all(list(filter(can_have_stops, codes.values())), self._with_stops, Topic.STOPS, purpose)

    def _with_stops(self, code: CodeType) -> CodeType:
        return with_stops(with_tests_apart(code), self.stop_class)

    def _is_worth_stops(self, cursor: Cursor) -> bool:
        plain_runs = _PLAIN_RUNS // 3 if self.tried or cursor.point.depth > _LONG_PATH else _PLAIN_RUNS
        return cursor.guide.runs >= plain_runs

    def add_base(self, stop: Stop, open_point: Point) -> None:
        """Where no paths can meet at the fork itself, those that were run so far have nothing to be joined at."""
        self.bases.add(stop)
        if isinstance(open_point, Fork) and open_point.obstacle and stop not in self.landmarks:
            self.landmarks.add(stop)
            raise Restart(Topic.STOPS, f"paths part inside a call at {open_point.line.short}, and join before it", stop)

    def is_base(self, stop: Stop, code: CodeType) -> bool:
        """To retrace only adds work where the sides do not join afterwards."""
        return stop in self.bases and self.retracings_left > 0 and self.partings[id(code)] < _MOST_PARTINGS
