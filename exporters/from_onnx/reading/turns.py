"""How many turns each loop of a file gets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph.exporters.lowering.turns import MAX_TURNS, PROVEN_TURNS, new_limit, turns_for
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, scalar
from stillgraph.rewrites.planning.limits import PlannedLimit, asked_for


class MoreTurns(BaseException):
    """An earlier run of this loop got too few turns, so the file must be read again."""


class Turns:
    """A loop inside another runs many times, and has one limit."""

    def __init__(self, requested: Mapping[str, int], samples: Sequence[Callable[[], Evaluator]], is_real: bool) -> None:
        self._requested, self._samples, self._origin = requested, samples, "samples" if is_real else "floor"
        self._limits: dict[SourceLine, PlannedLimit] = {}
        self._demands: dict[SourceLine, Node] = {}

    def is_reached(self, conditions: Sequence[Node]) -> bool:
        """Whether they all hold on some sample."""
        return any(all(sample()(condition)[0] for condition in conditions) for sample in self._samples)

    def values_seen(self, number: Node, conditions: Sequence[Node]) -> set[int]:
        """On the samples on which the conditions hold."""
        found = (sample()(number, *conditions) for sample in self._samples)
        return {int(value) for value, *holds in found if value is not None and all(holds)}

    def admits(self, line: SourceLine, done: int, most: int, conditions: Sequence[Node]) -> bool:
        """Whether a loop on data gets another turn after `done`. It can take no more than `most`."""
        limit = self._limits.setdefault(line, new_limit(line, len(self._limits)))
        if wanted := asked_for(self._requested, limit.site, line):
            limit.capacity, limit.origin = wanted, "user"
        elif most > PROVEN_TURNS and (done >= limit.capacity or turns_for(done + 1) > limit.capacity):
            needed = turns_for(done + 1 if self.is_reached(conditions) else 0)
            if needed > limit.capacity:
                limit.capacity, limit.origin = needed, self._origin
                if line in self._demands:
                    self._demands.clear()
                    raise MoreTurns
        is_admitted = done < limit.capacity or (limit.origin == "proven" and most <= PROVEN_TURNS)
        if done >= MAX_TURNS and (is_admitted or self.is_reached(conditions)):
            way_out = f"Give it fewer with capacity={{'{limit.site}': N}} or --capacity {limit.site}=N."
            raise Refused(f"This loop depends on the data, and takes more than {MAX_TURNS:,} turns.", way_out, line)
        return is_admitted

    def note(self, line: SourceLine, taken: Node, conditions: Sequence[Node]) -> None:
        """`taken` is one more than the capacity where the loop is cut short."""
        none = scalar(0, torch.int64)
        counted = functools.reduce(lambda inner, holds: ops.branch(holds, inner, none), reversed(conditions), taken)
        self._demands[line] = sizes.node(sizes.maximum(self._demands.get(line, none), counted))

    def settled(self) -> list[tuple[PlannedLimit, Node]]:
        for line, asked in self._demands.items():
            limit = self._limits[line]
            if limit.origin == "proven" or asked.bounds[1] <= limit.capacity:
                limit.capacity, limit.origin = asked.bounds[1], "proven"
        return [(self._limits[line], asked) for line, asked in self._demands.items()]
