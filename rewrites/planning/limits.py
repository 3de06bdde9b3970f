"""Names the sites, and chooses the capacity of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from stillgraph._base.errors import UsageError
from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind, Unsupported
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.bounds import UNBOUNDED
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node

CHEAP_SLOTS = 4096
_HEADROOM = 4
_FLOOR, _BLIND_FLOOR = 1024, 2048
_UNBOUNDED_FLOOR = 64  # such sizes are batches and sides, and are often multiplied
_NO_REAL_BOUND = 2**31 - 2  # only its dtype bounds a larger size
EVERY_SITE = "*"


@dataclass
class PlannedLimit:
    site: str
    kind: LimitKind  # nms, rounds, kept, mask, size, turns, axis, state, check, range or branch
    line: SourceLine
    capacity: int = 0
    origin: str = "proven"  # or "user", "samples", "floor", "default"
    message: str = ""
    macs: int = 0  # of the operators that run on its slots
    work: int = 0  # a rough measure of their time, in MACs, which counts their entries too


@dataclass(frozen=True)
class Slots:
    site: str
    capacity: int
    bound: int  # no tensor can use more of this size than that
    most_needed: int  # what it may report; where it cannot overflow, no more than its site's capacity

    def reported(self, needed: Node) -> Node:
        return ops.minimum(needed, self.most_needed) if needed.bounds[1] > self.most_needed else needed


def names_line(name: str, line: SourceLine) -> bool:
    """Whether `name` is that line or the user's line that led there, as in "model.py:31" or "src/model.py:31"."""
    if line.node:
        return name in (line.node, line.short)
    file, _, number = name.rpartition(":")
    is_here = (
        bool(file)
        and number == str(line.number)
        and PurePath(line.file).parts[-len(PurePath(file).parts) :] == PurePath(file).parts
    )
    return is_here or (line.caller is not None and names_line(name, line.caller))


def asked_for(requested: Mapping[str, int], site: str, line: SourceLine) -> int | None:
    """The user's capacity, by the site's name or by its line."""
    by_line = (capacity for name, capacity in requested.items() if names_line(name, line))
    return requested.get(site) or next(by_line, None)


def _described(limit: PlannedLimit) -> str:
    return f"{limit.site} ({limit.line.short})" if limit.line.number else limit.site


@dataclass
class Planner:
    """`samples` are real inputs; without any, capacities come from bounds and floors alone."""

    requested: Mapping[str, int]
    samples: Sequence[Callable[[], Evaluator]]
    limits: dict[str, PlannedLimit] = field(default_factory=dict)
    _sites: dict[tuple[str, SourceLine], str] = field(default_factory=dict)
    knows_all_sites: bool = True  # else a request may be meant for another graph

    @classmethod
    def like(cls, others: Sequence[PlannedLimit], known: dict[str, PlannedLimit]) -> Planner:
        """For a part of the graph that has those `others`: what is left of its sites keeps name and capacity."""
        sized = [limit for limit in others if limit.kind.has_capacity]
        requested = {limit.site: limit.capacity for limit in sized if limit.capacity}
        return cls(requested, [], known, {(x.kind, x.line): x.site for x in sized}, knows_all_sites=False)

    def site_for(self, kind: LimitKind, line: SourceLine) -> str:
        """One site a line of source: `mask`, `mask2`, and so on."""
        earlier = sum(other == kind for other, _ in self._sites)
        return self._sites.setdefault((kind, line), f"{kind}{earlier + 1 if earlier else ''}")

    def record(self, site: str, kind: LimitKind, line: SourceLine, capacity: int, origin: str) -> int:
        """A line may run many times. Those of its runs that can overflow set its capacity, if there are any."""
        limit = self.limits.setdefault(site, PlannedLimit(site, kind, line))
        if origin != "proven":
            limit.capacity = capacity if limit.origin == "proven" else max(limit.capacity, capacity)
            limit.origin = origin
        elif limit.origin == "proven":
            limit.capacity = max(limit.capacity, capacity)
        return capacity

    def settled(self, site: str, chosen: int, bound: int) -> Slots:
        """Once all runs of a line are recorded: each that can overflow gets the capacity that `exact` tests."""
        capacity = self.limits[site].capacity
        slots = min(max(chosen, capacity), bound)
        return Slots(site, slots, bound, bound if slots < bound else min(bound, capacity))

    def choose(
        self,
        site: str,
        kind: LimitKind,
        line: SourceLine,
        bound: int,
        cheap: bool,
        seen: Callable[[Evaluator], int],
        axes: int = 1,
    ) -> int:
        """`axes` is the number of guessed sizes that one tensor has with this one. They share one headroom."""
        wanted, origin = asked_for(self.requested, site, line) or self.requested.get(EVERY_SITE), "user"
        if wanted is None and bound >= UNBOUNDED and not self.samples:
            raise Unsupported(
                "This size depends on the data and has no upper bound.",
                f"Pass a real input, or give it one: capacity={{'{site}': N}}, or --capacity {site}=N.",
                line,
            )
        if wanted is None and cheap and bound < UNBOUNDED:
            wanted = bound
        elif wanted is None and self.samples:
            floor = _FLOOR if bound < _NO_REAL_BOUND and axes == 1 else _UNBOUNDED_FLOOR
            most = max(seen(sample()) for sample in self.samples)
            wanted, origin = max(floor, math.ceil(_HEADROOM ** (1 / axes) * most)), "samples"
        elif wanted is None:
            wanted, origin = _BLIND_FLOOR, "floor"
        return self.record(site, kind, line, min(wanted, bound), origin if wanted < bound else "proven")

    def check_requests(self) -> None:
        unknown = [
            name
            for name in sorted(set(self.requested) - set(self.limits) - {EVERY_SITE})
            if not any(names_line(name, limit.line) for limit in self.limits.values())
        ]
        if unknown and self.knows_all_sites:
            known = ", ".join(map(_described, self.limits.values())) or "none"
            raise UsageError(f"No capacity is named {unknown[0]!r}. This model's sites: {known}.")
