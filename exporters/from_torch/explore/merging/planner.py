"""Learns from the paths that nearly join which objects to replace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from stillgraph._python.origins import current_line
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic, may_learn
from stillgraph.exporters.from_torch.explore import points
from stillgraph.exporters.from_torch.explore.layers import Merging
from stillgraph.exporters.from_torch.explore.merging import forms
from stillgraph.exporters.from_torch.explore.merging.forms import Form
from stillgraph.exporters.from_torch.explore.merging.replacing import GUARD, follow_plan
from stillgraph.exporters.from_torch.explore.merging.sketches import (
    Plan,
    Sketch,
    difference_in_words,
    differences,
    sketch_of,
)
from stillgraph.exporters.from_torch.explore.points import JoinPoint, Point
from stillgraph.exporters.from_torch.explore.survey import Pattern, Survey

_TOLERATED = 2  # near misses; a model with so few is left as it is
_RIVALS = 8  # the latest join points that a new one is compared with


class MergePlanner(Merging):
    """The layer of merging. Its plan names the variables that have kept paths apart."""

    plan: Plan

    def __init__(self) -> None:
        self.plan = {}
        # A variable may hold lists of unlike items in different loops. Then each form is kept with a line of its loop.
        self._by_line: dict[Pattern, dict[int, Form]] = {}
        self.begin_exploration()

    def begin_exploration(self) -> None:
        self._found: Plan = {}
        self._misses, self._is_sketching = 0, bool(self.plan)  # only once two paths have failed to join
        self._alike: dict[Hashable, list[JoinPoint]] = defaultdict(list)
        self._sketches: dict[JoinPoint, Sketch] = {}
        self._differences: dict[JoinPoint, str] = {}

    def difference_at(self, point: JoinPoint) -> str:
        return self._differences.get(point, "")

    def before_join(self, survey: Callable[[], Survey]) -> None:
        if self.plan:
            follow_plan(self._plan_here(), survey)

    def _plan_here(self) -> Plan:
        rivals = {pattern: found for pattern, found in self._by_line.items() if pattern in self.plan and len(found) > 1}
        here = current_line().number if rivals else 0
        return self.plan | {key: found[min(found, key=lambda line: abs(line - here))] for key, found in rivals.items()}

    def observe(
        self, point: JoinPoint, source: Point, name: Hashable, survey: Callable[[], Survey], is_new: bool
    ) -> None:
        rivals = [other for other in self._alike[name] if other.arrivals and other is not point] if is_new else []
        if is_new:
            self._alike[name] = [*rivals, point]
        self._is_sketching |= bool(rivals)
        if self._is_sketching and point not in self._sketches:
            self._sketches[point] = sketch_of(survey())
        if rivals:
            others = points.not_behind(rivals[-_RIVALS:], source)
            sketches = [self._sketches[x] for x in others if x in self._sketches]
            self._differences[point] = difference_in_words(self._sketches[point], sketches[-1]) if sketches else ""
            self._compare(self._sketches[point], sketches)

    def _compare(self, sketch: Sketch, others: Collection[Sketch]) -> None:
        plans = [plan for other in others if (plan := differences(sketch, other)) is not None]
        best = min(plans, key=len, default={})
        new = {
            pattern: form for pattern, form in best.items() if self._learn(pattern, form) or pattern not in self.plan
        }
        self._misses += bool(new)
        for pattern in new:
            self._found[pattern] = next(iter(self._by_line.get(pattern, {}).values()), None)
        # With a plan it learns at once, since a restart costs more the later it comes.
        if self._misses > (0 if self.plan else _TOLERATED) and may_learn(Topic.MERGING):
            self.plan, self.guard = self.plan | self._found, GUARD
            names = dict.fromkeys(name for _, name, *_ in self._found if isinstance(name, str))
            raise Restart(Topic.MERGING, f"paths differ only in {', '.join(names) or 'unnamed values'}")

    def _learn(self, pattern: Pattern, form: Form | None) -> bool:
        """Tells whether the plan lacks that form of a list's items."""
        if form is None:
            return False
        known = self._by_line.setdefault(pattern, {})
        for line, other in known.items():
            if joint := forms.common_form([form, other]):
                known[line] = joint
                return joint != other or (len(known) == 1 and joint != self.plan.get(pattern))
        is_new = current_line().number not in known
        known.setdefault(current_line().number, form)
        return is_new
