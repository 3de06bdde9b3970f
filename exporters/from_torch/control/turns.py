"""The capacities of a model's loops on data.

A loop is unrolled until it ends whatever the data, or up to its capacity. A path that goes on past that is left out,
and asks one turn more of the limit than it has.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused, Unsupported
from stillgraph.exporters.from_torch.control.restarts import Restart, Topic
from stillgraph.exporters.lowering.turns import AMPLE_TURNS, FEWEST_TURNS, MAX_TURNS, PROVEN_TURNS, new_limit, turns_for
from stillgraph.rewrites.ir.graph import Node, scalar
from stillgraph.rewrites.planning.limits import PlannedLimit, asked_for

MAX_TURNS_IN_ALL = 150_000  # in all runs: a branch inside a loop is a run from the start
_PROVEN_NODES = 20_000  # a `while` whose turns build more gets a capacity, even if it would end
_MOST_PLAIN_TURNS = _MOST_PLAIN_NODES = 1_000_000  # of a `while` that asks nothing about the data


class OutOfTurns(Unsupported):
    """Ends a path. As for any refusal, the model cannot catch it and go on."""


class StateSummary(NamedTuple):
    """A state, without the means to assign to it, which would keep the model's objects alive."""

    key: tuple[Hashable, ...]
    values: tuple[Node, ...]


@dataclass
class Trend:
    """How the model's state changes from turn to turn. It only tells when to stop looking for a loop's end."""

    growth: int = 0  # in parts
    stands_still: bool = False  # nothing but data has changed, so no later turn brings an end that can be proven
    _latest: StateSummary | None = None

    def note(self, state: StateSummary | None) -> None:
        if state and (earlier := self._latest):
            self.growth += len(state.key) - len(earlier.key)
            self.stands_still = state is not earlier and state.key == earlier.key and _ranges(state) == _ranges(earlier)
        self._latest = state


def _ranges(state: StateSummary) -> list[object]:
    return [x if x.is_constant else None if x.is_float else x.bounds for x in state.values]


@dataclass
class LoopLimits:
    """The limits of one capture's loops, by their lines. A loop is on data once a path asks about the data in it."""

    requested: Mapping[str, int]
    _waiting: SourceLine | None = None  # the loop for whose capacity the samples' turns are being counted
    _limits: dict[SourceLine, PlannedLimit] = field(default_factory=dict)
    _turns_in_all: int = 0
    _seen: Mapping[SourceLine, int] | None = None  # the most turns that a sample takes
    _has_real_samples: bool = False
    _unrolled: Counter[SourceLine] = field(default_factory=Counter)  # the most turns on any path so far

    def __contains__(self, line: SourceLine) -> bool:
        return line in self._limits

    @property
    def is_measuring(self) -> bool:
        return self._waiting is not None

    def note_on_data(self, line: SourceLine) -> None:
        if line not in self._limits:
            limit = self._limits[line] = new_limit(line, len(self._limits))
            if wanted := asked_for(self.requested, limit.site, line):
                limit.capacity, limit.origin = wanted, "user"
                raise Restart(Topic.CAPACITY, f"the loop at {line.short} has the capacity {wanted}", line)

    def note_cost(self, line: SourceLine, macs: int) -> None:
        if line in self._limits:
            self._limits[line].macs = max(self._limits[line].macs, macs)

    def require_capacity(self, line: SourceLine) -> None:
        limit = self._limits[line]
        if limit.capacity or self.is_measuring:
            return
        if self._seen is None:
            self._waiting = line
            raise Restart(
                Topic.CAPACITY, f"the loop at {line.short} has no end in sight, so the samples tell its capacity", line
            )
        limit.capacity = turns_for(self._seen.get(line, 0))
        limit.origin = "samples" if self._has_real_samples else "floor"
        if self._unrolled[line] > limit.capacity:
            raise Restart(Topic.CAPACITY, f"the loop at {line.short} has the capacity {limit.capacity}", line)

    def learn(self, seen: Mapping[SourceLine, int], has_real_samples: bool) -> NoReturn:
        """`seen` has the most turns that the samples take."""
        line, self._waiting, self._seen, self._has_real_samples = self._waiting, None, seen, has_real_samples
        assert line
        self.require_capacity(line)
        raise Restart(Topic.CAPACITY, f"the loop at {line.short} has the capacity {self._limits[line].capacity}", line)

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
        is_costly = nodes > _PROVEN_NODES or (turn > AMPLE_TURNS and trend.growth > turn)
        if not is_bounded and (turn > PROVEN_TURNS or (turn > FEWEST_TURNS and (is_costly or trend.stands_still))):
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
