"""Explores the paths through a model, and folds them into one program.

The example's path is run first, then each side that no run has taken, the earliest first. A run that arrives in
a known state joins it: the values of both become one choice, and the run goes on with that in place of all that
was known from there. So n independent branches cost about n runs and not 2^n. A side beyond the budget clears
`exact`.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Callable, Hashable, Sequence

from stillgraph._base import scoped
from stillgraph._base.errors import first_line
from stillgraph._base.lines import NOWHERE, SourceLine
from stillgraph._base.refusals import LimitKind, Reason, Refused, Unsupported
from stillgraph._python.origins import current_line
from stillgraph.exporters.from_torch.control.loops import Loops
from stillgraph.exporters.from_torch.control.restarts import Rerun
from stillgraph.exporters.from_torch.control.turns import LoopLimits
from stillgraph.exporters.from_torch.dispatch import blame
from stillgraph.exporters.from_torch.explore import points
from stillgraph.exporters.from_torch.explore.choices import Outcome, chosen_outcome, failure
from stillgraph.exporters.from_torch.explore.cursor import Guide
from stillgraph.exporters.from_torch.explore.journal import Journal
from stillgraph.exporters.from_torch.explore.layers import Merging, Resumer
from stillgraph.exporters.from_torch.explore.points import Edge, End, Fork, JoinPoint, Point
from stillgraph.exporters.from_torch.explore.results import Results
from stillgraph.exporters.lowering.captured import Captured, Sample
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program

_FORKS_AHEAD = 12  # so many a run goes on past a side that it leaves open, for that side to find a join point


class Joins(enum.IntEnum):
    """Which paths may join."""

    NONE = 0
    BETWEEN_EQUAL_CONSTANTS = 1
    BETWEEN_EQUAL_OBJECTS = 2
    ALL = 3  # also where numbers, sizes and lists differ


class JoinedTooMuch(Exception):
    """A path fails after a join. It may have needed a value that each path alone knows, as `numpy()` does."""


class Explorer:
    """One exploration of a model's paths, from the first run to the folded program."""

    def __init__(
        self,
        run: Callable[[Guide], End],
        budget: int,
        joins: Joins,
        loops: LoopLimits,
        merging: Merging,
        journal: Journal,
    ) -> None:
        self._loops, self._staying = loops, dict[Hashable, bool]()
        self._run_model, self._budget, self._may_join = run, budget, joins > Joins.NONE
        self._joins_constants, self._merging, self._journal = joins >= Joins.BETWEEN_EQUAL_OBJECTS, merging, journal
        self._is_on_known_paths = True  # the present run
        self._run_has_joined = False
        self._runs, self._has_joined, self._has_joined_constants = 0, False, False
        self._start = Point()
        self._joiner: dict[Hashable, list[JoinPoint]] = {}
        self._open: list[tuple[int, int, Point]] = []
        self._serials = itertools.count()
        self._last_sides: dict[Hashable, bool] = {}
        self._raised: dict[Hashable, End | None] = {}
        self.example_forks = 0
        self.missing_sides: set[SourceLine] = set()  # where paths that no run took to their end leave the graph

    @property
    def has_run_all_sides(self) -> bool:
        return self._next_open() is None

    @property
    def has_replaced(self) -> bool:
        return bool(self._merging.plan)

    def explore(self, inputs: list[Node], samples: Sequence[Sample]) -> Captured:
        example = self._follow(samples[0])
        if example.cut:
            raise Refused(f"{example.cut.problem} The example needs more.", example.cut.way_out, example.cut.line)
        assert example.outline
        self.example_forks = sum(isinstance(point, Fork) for point in points.way_to(example))
        if self._may_join:  # a join drops paths, so the other samples' are secured after the last one
            self._run_open_sides(self._budget - min(len(samples) - 1, self._budget // 2))
            self._may_join = False
        if self._next_open() or any(end.error for end in points.following(self._start) if isinstance(end, End)):
            for sample in samples:
                self._follow(sample)
        self._run_open_sides(self._budget)
        ends = [point for point in points.following(self._start)[::-1] if isinstance(point, End) and point.outline]
        results = Results(list(dict.fromkeys([example, *ends])), _last_branch)
        result = self._folded(results)
        assert result.outputs is not None
        loops = self._loops.settled(result.turns)
        program = Program(inputs, result.outputs, result.failures, [(limit.site, asked) for limit, asked in loops])
        limits = [limit for limit, _ in loops]
        return Captured(program, results.names, results.warnings, limits, returned=results.described)

    def most_turns(self, samples: Sequence[Sample]) -> dict[SourceLine, int]:
        """That each loop takes on these samples."""
        for sample in samples:
            self._follow(sample)
        edges = [edge for point in points.following(self._start) for edge in point.sides.values()]
        return dict(sorted((entry for edge in edges for entry in edge.turns.items()), key=lambda x: x[1]))

    def _follow(self, sample: Sample) -> End:
        evaluator, point = sample.evaluator(), self._start

        def side_of(fork: Fork) -> bool:
            return bool(evaluator(fork.condition)[0])

        while edge := point.sides.get(side_of(point) if isinstance(point, Fork) else True):
            point = edge.target
        end = point if isinstance(point, End) else None
        while end is None:
            end = self._run(side_of, may_resume=False)
        if end.error is not None and sample.runs_in_eager():
            is_after_a_join = self._has_joined or self.has_replaced
            raise JoinedTooMuch(first_line(end.error)) if is_after_a_join else blame.as_refusal(end.error)
        return end

    def _run_open_sides(self, budget: int) -> None:
        while self._runs < budget and (point := self._next_open()):
            if isinstance(point, Fork) and _is_only_to_raise(point):
                self._end_raising_side(point)
            else:
                self._run(self._policy_toward(point), may_resume=self._may_join)

    def _end_raising_side(self, fork: Fork) -> None:
        """Only the first of a line gets a run. So a check inside a loop does not cost one for each turn."""
        side = bool(fork.raising_side)
        if known := self._raised.get(fork.stack):
            self._add(Edge(fork, side, End(known.outcome, error=known.error), set(), []))
        elif end := self._run(self._policy_toward(fork), may_resume=False):
            has_raised = isinstance(end.error, Exception) and _last_fork(end) is fork
            self._raised[fork.stack], fork.raising_side = end if has_raised else None, None

    def _policy_toward(self, point: Point) -> Callable[[Fork], bool]:
        """Past `point` it takes the sides that were taken last, and loops keep going."""
        way, usual = points.way_to(point), dict(self._last_sides)
        if isinstance(point, Fork):
            way[point] = usual[point.stack] = True not in point.sides
        return lambda fork: way.get(fork, self._staying.get(fork.stack, usual.get(fork.stack, False)))

    def _next_open(self) -> Point | None:
        while self._open:
            if _is_open(point := self._open[0][2]):
                return point
            heapq.heappop(self._open)
        return None

    def _run(self, policy: Callable[[Fork], bool], may_resume: bool) -> End | None:
        landmark: Fork | None = None
        new_forks, self._run_has_joined = itertools.count(), False

        def choose(fork: Fork) -> bool:
            nonlocal landmark
            if may_resume and self._run_has_joined and not fork.sides and not next(new_forks) % _FORKS_AHEAD:
                if landmark and self._has_open_side_before(landmark):
                    self._runs += 1
                    raise Rerun("it has paused, since an earlier side may yet join and change all that follows")
                landmark = fork
            side = self._last_sides[fork.stack] = policy(fork)
            return side

        loops, joining = Loops(self._loops, self._staying), (self._may_join, self._joins_constants)
        graph = self._start, choose, self._add, self._join_point_for
        guide = Guide(*graph, *joining, loops, may_resume, self._runs, self._raised)
        self._journal.begin_run()
        self._is_on_known_paths, outcome = True, "is broken off"
        try:
            end = self._run_model(guide)
            outcome = "returns" if end.outline else _how_it_ends(end)
        except Rerun as rerun:
            outcome = f"does not count: {rerun}"
            return None
        finally:
            self._journal.end_run(outcome)
        self._runs += 1
        if isinstance(end.error, Unsupported) and (self._has_joined_constants or self.has_replaced):
            raise JoinedTooMuch(first_line(end.error))
        return end

    def _has_open_side_before(self, fork: Fork) -> bool:
        """That needs a run of its own."""
        earlier = filter(_is_open, points.leading_to(fork)[1:])
        return any(not _is_only_to_raise(point) and not scoped.get(Resumer).will_resume(point) for point in earlier)

    def _note(self, edge: Edge) -> None:
        if self._is_on_known_paths and edge.source is not self._start:
            fork, side = edge.source, edge.side
            self._journal.note_start(_last_branch(fork), side if isinstance(fork, Fork) else None)
        self._is_on_known_paths = False
        if isinstance(edge.target, JoinPoint) and (difference := self._merging.difference_at(edge.target)):
            self._journal.note_difference(current_line(), difference)
        if isinstance(edge.target, Fork):
            self._journal.note("forks", edge.target.line, edge.target.obstacle)
        elif len(edge.target.arrivals) > 1:
            self._journal.note("joins", current_line())

    def _add(self, edge: Edge) -> None:
        points.arrive(edge)
        self._note(edge)
        target, reopened = edge.target, [edge.target]
        if isinstance(target, JoinPoint) and len(target.arrivals) > 1:
            self._has_joined = self._run_has_joined = True
            reopened = list(points.drop_future(target))
            pairs = zip(target.arrivals[0].values, edge.values, strict=True)
            self._has_joined_constants |= any(a is not b and (a.is_constant or b.is_constant) for a, b in pairs)
        for point in reopened:
            if point.arrivals and not isinstance(point, End):
                heapq.heappush(self._open, (point.depth, next(self._serials), point))

    def _join_point_for(self, key: Hashable, source: Point) -> JoinPoint:
        """The earliest one in this state that is not on the way to `source`, else a new one."""
        known = self._joiner[key] = [join_point for join_point in self._joiner.get(key, ()) if join_point.arrivals]
        if self._may_join and (others := points.not_behind(known, source)):
            return min(others, key=lambda join_point: join_point.depth)
        known.append(JoinPoint(key))
        return known[-1]

    def _folded(self, returned: Results) -> Outcome:
        everything = points.following(self._start)
        choices, results = points.choices_among(everything), dict[Point, Outcome]()

        def after(point: Point, side: bool) -> Outcome:
            if edge := point.sides.get(side):
                turns = {line: turn for line, turn in edge.turns.items() if line in self._loops}
                return results[edge.target].after(edge.failures, turns)
            problem = f"its other side is not in the graph, for max_paths={self._budget} was used up"
            line, why = self._journal.busiest_line(), self._journal.why_apart()
            cause = f" (paths multiply at {line.short}" if line else ""
            cause += "" if not line else f"; paths cannot join, since {why})" if why else ")"
            self.missing_sides.add(_last_branch(point))
            return failure(Reason(LimitKind.BRANCH, _last_branch(point), problem + cause))

        for point in everything:
            if isinstance(point, End) and point.outline:
                results[point] = returned.outcome_at(point)
            elif isinstance(point, End):
                results[point] = point.outcome
                self.missing_sides |= {why.line for why in point.outcome.failures if why.kind == LimitKind.BRANCH}
            elif isinstance(point, Fork):
                results[point] = chosen_outcome(point.chooser(choices), after(point, True), after(point, False))
            else:
                results[point] = after(point, True)
        return results[self._start]


def _how_it_ends(end: End) -> str:
    if end.cut:
        return "runs out of turns"
    return f"is left out: {end.error.problem}" if isinstance(end.error, Unsupported) else f"raises {end.error!r:.100}"


def _is_open(point: Point) -> bool:
    return bool(point.arrivals) and len(point.sides) < (2 if isinstance(point, Fork) else 1)


def _is_only_to_raise(point: Point) -> bool:
    return isinstance(point, Fork) and point.raising_side not in (None, *point.sides) and bool(point.sides)


def _last_fork(point: Point) -> Fork | None:
    while not isinstance(point, Fork) and point.arrivals:
        point = point.arrivals[0].source
    return point if isinstance(point, Fork) else None


def _last_branch(point: Point) -> SourceLine:
    return fork.line if (fork := _last_fork(point)) else NOWHERE
