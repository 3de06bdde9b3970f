"""How many turns each loop on data gets.

A loop is unrolled until it ends whatever the data, or up to its capacity. A path that goes on past that is left out,
and asks one turn more of the limit than it has.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused, Unsupported
from stillgraph.exporters.from_torch.capture.entries import Abandoned
from stillgraph.exporters.from_torch.capture.redirect import Restart
from stillgraph.rewrites.ir.graph import Node, scalar
from stillgraph.rewrites.planning.limits import PlannedLimit, asked_for

MAX_TURNS = 1024  # of one loop, on one path
MAX_TURNS_IN_ALL = 150_000  # in all runs: a branch inside a loop is a run from the start
_PROVEN_TURNS = 512  # a `while` loop that ends within these needs no capacity, unless it builds
_PROVEN_NODES = 20_000  # more nodes than these
_MOST_PLAIN_TURNS = _MOST_PLAIN_NODES = 1_000_000  # of a `while` that asks nothing about the data
_FLOOR, _HEADROOM, _AMPLE = 32, 4, 128


def turns_for(needed: int) -> int:
    """The capacity of a loop in which the samples take that many turns."""
    return min(max(_FLOOR, min(_HEADROOM * needed, max(2 * needed, _AMPLE))), MAX_TURNS)


class NeedsCapacity(Abandoned):
    """The samples' turns have yet to be counted."""

    def __init__(self, line: SourceLine) -> None:
        self.line = line


class OutOfTurns(Unsupported):
    """Ends a path. As for any refusal, the model cannot catch it and go on."""


class Glimpse(NamedTuple):
    """A state, without the means to assign to it, which would keep the model's objects alive."""

    key: tuple[Hashable, ...]
    values: tuple[Node, ...]


@dataclass
class Trend:
    """How the model's state changes from turn to turn. It only tells when to stop looking for a loop's end."""

    growth: int = 0  # in parts
    stands_still: bool = False  # nothing but data has changed, so no later turn brings an end that can be proven
    _latest: Glimpse | None = None

    def note(self, state: Glimpse | None) -> None:
        if state and (earlier := self._latest):
            self.growth += len(state.key) - len(earlier.key)
            self.stands_still = state is not earlier and state.key == earlier.key and _ranges(state) == _ranges(earlier)
        self._latest = state


def _ranges(state: Glimpse) -> list[object]:
    return [x if x.is_constant else None if x.is_float else x.bounds for x in state.values]


@dataclass
class LoopLimits:
    """Of one capture. A loop is known by its line, and is on data once a path has asked about the data inside it."""

    requested: Mapping[str, int]
    is_measuring: bool = False  # the samples are followed, to see how many turns they take
    _limits: dict[SourceLine, PlannedLimit] = field(default_factory=dict)
    _turns_in_all: int = 0
    _seen: Mapping[SourceLine, int] | None = None  # the most turns that a sample takes
    _has_real_samples: bool = False
    _unrolled: Counter[SourceLine] = field(default_factory=Counter)  # the most turns on any path so far

    def __contains__(self, line: SourceLine) -> bool:
        return line in self._limits

    def note_on_data(self, line: SourceLine) -> None:
        if line not in self._limits:
            site = f"turns{len(self._limits) + 1 if self._limits else ''}"
            limit = self._limits[line] = PlannedLimit(site, "turns", line)
            if wanted := asked_for(self.requested, site, line):
                limit.capacity, limit.origin = wanted, "user"
                raise Restart

    def note_cost(self, line: SourceLine, macs: int) -> None:
        if line in self._limits:
            self._limits[line].macs = max(self._limits[line].macs, macs)

    def require_capacity(self, line: SourceLine) -> None:
        limit = self._limits[line]
        if limit.capacity or self.is_measuring:
            return
        if self._seen is None:
            raise NeedsCapacity(line)
        limit.capacity = turns_for(self._seen.get(line, 0))
        limit.origin = "samples" if self._has_real_samples else "floor"
        if self._unrolled[line] > limit.capacity:
            raise Restart

    def learn(self, seen: Mapping[SourceLine, int], has_real_samples: bool) -> None:
        self._seen, self._has_real_samples = seen, has_real_samples

    def admit(self, line: SourceLine, turn: int, nodes: int, trend: Trend, is_bounded: bool) -> None:
        """`nodes` were built by the loop's turns so far."""
        limit = self._limits.get(line)
        if limit is None:
            if turn > _MOST_PLAIN_TURNS or nodes > _MOST_PLAIN_NODES:
                raise Refused("On some path this loop does not seem to end.", line=line)
            return
        self._turns_in_all += 1
        if self._turns_in_all > MAX_TURNS_IN_ALL:
            raise self._refusal(line, f"Unrolling this loop on every path takes more than {MAX_TURNS_IN_ALL:,} turns.")
        # Each turn describes the whole state, so one that keeps growing costs the square of the turns.
        is_costly = nodes > _PROVEN_NODES or (turn > _AMPLE and trend.growth > turn)
        if not is_bounded and (turn > _PROVEN_TURNS or (turn > _FLOOR and (is_costly or trend.stands_still))):
            self.require_capacity(line)
        if self.is_past_capacity(line, turn):
            raise OutOfTurns(
                f"This loop takes more turns than its capacity, {limit.capacity}.", self._way_out(line), line
            )
        if turn > MAX_TURNS:
            raise self._refusal(line, f"This loop depends on the data, and takes more than {MAX_TURNS:,} turns.")
        if not self.is_measuring:
            self._unrolled[line] = max(self._unrolled[line], turn)

    def is_past_capacity(self, line: SourceLine, turn: int) -> bool:
        limit = self._limits.get(line)
        return limit is not None and 0 < limit.capacity < turn and not (self.is_measuring and limit.origin != "user")

    def settled(self, demands: Mapping[SourceLine, Node]) -> list[tuple[PlannedLimit, Node]]:
        """Each limit with what an input asks of it. A loop whose turns the data does not decide has none."""
        found = []
        for line, limit in self._limits.items():
            asked = demands.get(line, scalar(0, torch.int64))
            least, most = asked.bounds
            if least == most and limit.origin != "user":
                continue
            capacity, origin = (limit.capacity, limit.origin) if 0 < limit.capacity < most else (most, "proven")
            found.append(
                (dataclasses.replace(limit, capacity=capacity, origin=origin, macs=limit.macs * capacity), asked)
            )
        return found

    def _way_out(self, line: SourceLine) -> str:
        site = self._limits[line].site
        return f"Set it with capacity={{'{site}': N}} or --capacity {site}=N, or replace the function with a hook."

    def _refusal(self, line: SourceLine, problem: str) -> Refused:
        return Refused(problem, self._way_out(line).replace("Set it", "Give it fewer"), line)
