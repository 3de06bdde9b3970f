"""The two layers that save runs, as the exploration sees them. These classes are each layer switched off.

No result rests on either: without them, more paths get a run of their own, or are left out and flagged.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING

from stillgraph.exporters.from_torch.explore.points import Edge, Fork, JoinPoint, Point
from stillgraph.exporters.from_torch.explore.survey import Pattern, Survey
from stillgraph.exporters.from_torch.values.stand_ins import IdentityGuard

if TYPE_CHECKING:
    from stillgraph.exporters.from_torch.explore.joins import Joiner, Location


class Merging:
    """Gives numbers, sizes and lists stand-ins before a join, so that states which differ in them are equal."""

    plan: Collection[Pattern] = ()  # the variables that get stand-ins
    guard: IdentityGuard | None = None  # in force while there are any

    def begin_exploration(self) -> None:
        pass

    def before_join(self, survey: Callable[[], Survey]) -> None:
        """May replace what the running model holds."""

    def observe(
        self, point: JoinPoint, source: Point, name: Hashable, survey: Callable[[], Survey], is_new: bool
    ) -> None:
        """A run has come to a join point. Those of one `name` ought to be one. May raise `Restart`."""

    def difference_at(self, point: JoinPoint) -> str:
        """What has kept its state from equalling an earlier one of the same name, if that is known."""
        return ""


class Resumer:
    """Lets one run take the other side of its own forks."""

    def put_off(self, fork: Fork, location: Location, exit_arrival: Edge | None) -> None:
        """May keep the side that the run does not take. If that leaves a loop, it has arrived at a join point."""

    def will_resume(self, point: Point) -> bool:
        """Whether it has kept the open side of that point."""
        return False

    def note_open_side(self) -> None:
        """Known edges have led the run to a side that none has taken."""

    def check(self) -> None:
        """Raises if nothing of this run may be kept."""


class Resuming:
    """Makes each run's resumer, and keeps what they learn."""

    def begin_exploration(self, max_paths: int) -> None:
        pass

    def give_up(self) -> bool:
        """Switches the layer off. Tells whether that changes anything."""
        return False

    def resumer_for(self, joiner: Joiner, check: Callable[[], None]) -> Resumer:
        """`check` raises if nothing of the run may be kept."""
        return Resumer()
