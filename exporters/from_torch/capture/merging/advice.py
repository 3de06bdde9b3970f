"""Learns from the paths that nearly join which objects to replace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable

from stillgraph.exporters.from_torch.capture.merging import forms
from stillgraph.exporters.from_torch.capture.merging.forms import Form
from stillgraph.exporters.from_torch.capture.merging.sketches import Plan, Sketch, differences
from stillgraph.exporters.from_torch.capture.merging.survey import Pattern
from stillgraph.exporters.from_torch.capture.points import Meeting
from stillgraph.exporters.from_torch.capture.redirect import Restart

_TOLERATED = 2  # near misses; a model with so few is left as it is
_MOST_PLANS = 12


class Adviser:
    """Of one capture."""

    def __init__(self) -> None:
        self.plan: Plan = {}
        self.is_sketching = False  # only once two paths have failed to join
        self._plans = 0
        self._found: Plan = {}
        self._misses = 0
        self._alike: dict[Hashable, list[Meeting]] = defaultdict(list)

    def start(self) -> None:
        self._alike.clear()
        self._found, self._misses, self.is_sketching = {}, 0, False

    def rivals(self, spot: Hashable, meeting: Meeting) -> list[Meeting]:
        """The other meetings at about the same spot of the program."""
        alike = [other for other in self._alike[spot] if other.arrivals and other is not meeting]
        self._alike[spot] = [*alike, meeting]
        self.is_sketching |= bool(alike)
        return alike

    def compare(self, sketch: Sketch, others: Collection[Sketch]) -> None:
        """Raises `Restart` once the plan has grown."""
        plans = [plan for other in others if (plan := differences(sketch, other)) is not None]
        new = {
            pattern: form for pattern, form in min(plans, key=len, default={}).items() if self._is_new(pattern, form)
        }
        self._misses += bool(new)
        for pattern, form in new.items():
            earlier = self._found.get(pattern) or self.plan.get(pattern)
            self._found[pattern] = (earlier and forms.common_form([form, earlier])) or form
        if self._misses > _TOLERATED and self._plans < _MOST_PLANS:
            self.plan |= self._found
            self._plans += 1
            raise Restart

    def _is_new(self, pattern: Pattern, form: Form | None) -> bool:
        known = self.plan.get(pattern)
        return pattern not in self.plan or (form is not None and forms.common_form([form, known]) not in (known, None))
