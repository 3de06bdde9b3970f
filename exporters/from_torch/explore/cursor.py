"""Where one run stands among the points of all runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph._heap.watch import Watcher
from stillgraph._python.origins import current_line
from stillgraph.exporters.from_torch.control.loops import Loops
from stillgraph.exporters.from_torch.explore.points import Edge, End, Fork, JoinPoint, Point
from stillgraph.exporters.lowering.oracle import Oracle
from stillgraph.rewrites.ir.graph import Node, current

_MOST_QUESTIONS = 4096  # at one line in one run, for loops whose turns are not counted


class Unrepeatable(Refused):
    """A run has left the edge that an earlier one took from the same point."""

    def __init__(self, line: SourceLine | None) -> None:
        super().__init__(
            "The model did something else here when it was run again on the same path.",
            "It keeps state that cannot be put back, or reads a clock: remove that, or replace it with a hook.",
            line,
        )


@dataclass(frozen=True)
class Guide:
    """Leads a run through the known paths, and takes what is new."""

    start: Point
    choose: Callable[[Fork], bool]
    add: Callable[[Edge], None]
    join_point_for: Callable[[Hashable, Point], JoinPoint]
    may_join: bool
    joins_constants: bool
    loops: Loops
    may_resume: bool  # whether it may take both sides of a fork
    runs: int  # so far
    raised: Mapping[Hashable, End | None]  # by the stack of a fork, the end of its raising side; None if it is caught


class Cursor:
    """A run's position in the graph of paths: the last point, and the side that it took there."""

    def __init__(self, guide: Guide, oracle: Oracle, watcher: Watcher) -> None:
        self.guide, self.oracle, self._watcher = guide, oracle, watcher
        self.point, self.side = guide.start, True
        self.stops = 0  # since that point
        self.way: dict[Point, bool] = {}  # sides to take, whatever the guide says
        self.on_open_side: Callable[[], None] = lambda: None  # where known edges have led to one
        self.questions: Counter[Hashable] = Counter()  # by their call stack
        self.last_stamps: tuple[Hashable, ...] = ()
        self._unseen_changes = watcher.unseen_changes
        self._last_unseen_change: Hashable = None

    @property
    def known(self) -> Edge | None:
        """The edge that the run is on, if an earlier one took it."""
        return self.point.sides.get(self.side)

    def go_to(self, target: Point, values: tuple[Node, ...] = ()) -> None:
        """Tells the guide if the way there is new."""
        space, failures = current(), self.oracle.failures
        turns = self.guide.loops.pass_point(space.built)
        was_known = self.known is not None
        if not was_known:
            facts = dict(self.oracle.facts) if isinstance(target, JoinPoint) else {}
            built = set(space.built)
            self.guide.add(Edge(self.point, self.side, target, built, failures, values, facts, turns, self.stops))
        space.built, self.oracle.failures = [], []
        self.point, self.side, self.stops = target, True, 0
        if was_known and isinstance(target, JoinPoint) and not self.known:
            self.on_open_side()

    def take_side(self, fork: Fork) -> None:
        self.side = self.way.pop(fork) if fork in self.way else self.guide.choose(fork)
        self.guide.loops.note_side(fork.stack, self.side)
        if fork.sides and not self.known:
            self.on_open_side()

    def stamps(self) -> tuple[Hashable, ...]:
        """When this run last changed what cannot be compared. Equal stamps are from before two paths parted."""
        now = self.point, self.side
        if self._watcher.unseen_changes != self._unseen_changes:
            self._unseen_changes, self._last_unseen_change = self._watcher.unseen_changes, now
        self.last_stamps = self._last_unseen_change, *self._watcher.heap.stamps(now)
        return self.last_stamps

    def count_question(self, stack: Hashable) -> None:
        self.questions[stack] += 1
        if self.questions[stack] > _MOST_QUESTIONS:
            raise Refused(
                f"This line branches on the data more than {_MOST_QUESTIONS:,} times in one call.",
                "Write the loop as a `while`, which gets a capacity, or replace the function with a hook.",
                current_line(),
            )
