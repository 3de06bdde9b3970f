"""Joins the results of a branch's two sides, choosing between them as early as possible.

Before: `select(c, head(a), head(b))`. After: `head(select(c, a, b))`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason
from stillgraph.exporters.from_torch.explore.budget import require_room_for_nodes
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, at, remake, scalar


@dataclass
class Outcome:
    """What the model gives from some point on."""

    outputs: list[Node] | None  # None where eager raises, or the path is not in the graph
    failures: dict[Reason, Node]
    turns: dict[SourceLine, Node] = field(default_factory=dict)  # the most that each loop takes

    def after(self, failures: list[tuple[Reason, Node]], turns: Mapping[SourceLine, int]) -> Outcome:
        most = {line: sizes.node(sizes.maximum(self.turns.get(line, 0), turn)) for line, turn in turns.items()}
        joined = dict(self.failures)
        for reason, failed in failures:
            known = joined.get(reason)
            joined[reason] = failed if known in (None, failed) else ops.either(failed, known)
        return Outcome(self.outputs, joined, self.turns | most)


def failure(reason: Reason) -> Outcome:
    return Outcome(None, {reason: scalar(True, torch.bool)})


def _interchangeable(a: Node, b: Node) -> bool:
    if a is b:
        return True
    if a.is_constant and b.is_constant:  # other weights or indices mean another part of the model
        return False
    same_kind = [
        m == n or (isinstance(m, Node) and isinstance(n, Node)) for m, n in zip(a.shape, b.shape, strict=False)
    ]
    return a.dtype == b.dtype and a.rank == b.rank and all(same_kind)


class _Ages:
    """The depth of the point before which each node was built. What the fold builds is later than all."""

    def __init__(self, first_built: Mapping[Node, int]) -> None:
        self._first_built = first_built
        self.of_last_layer = Memo().remembering(self._of_last_layer)

    def of(self, x: Node) -> float:
        return self._first_built.get(x, math.inf)

    def _of_last_layer(self, x: Node) -> float:
        if x.op in (prims.CONV, prims.MATMUL) and x.is_float and x.inputs[1].is_constant:
            return self.of(x)
        return min(self.of(x), max(map(self.of_last_layer, x.inputs), default=0)) if x.is_float else 0


class Choices:
    """The choices of one fold, from its last fork to its first.

    Two ways to one value, as `if a or b` has, become one condition. Else that value would be merged with itself.
    """

    def __init__(self, first_built: Mapping[Node, int]) -> None:
        """`first_built` has the depth of the earliest point before which a run built each node."""
        self._ages = _Ages(first_built)
        self._made: dict[Node, tuple[Node, Node, Node]] = {}  # the condition and both values behind each result

    def between(self, condition: Node, line: SourceLine, depth: int) -> Callable[[Node, Node], Node]:
        """Gives `a` where the condition holds, else `b`. The nodes from before the branch stay as they are."""
        mergers = functools.cache(lambda condition: _Merger(condition, line, depth, self._ages))

        def choose(a: Node, b: Node) -> Node:
            with at(line):
                holds, a, b = self._flattened(condition, a, b)
                result = mergers(holds).join(a, b)
            if result is not a and result is not b:
                self._made[result] = holds, a, b
            return result

        return choose

    def _flattened(self, condition: Node, a: Node, b: Node) -> tuple[Node, Node, Node]:
        yes, no = scalar(True, torch.bool), scalar(False, torch.bool)
        if a in self._made and b in self._made and {*self._made[a][1:]} == {*self._made[b][1:]}:
            (inner, first, second), (other, leading, _) = self._made[a], self._made[b]
            return ops.branch(condition, inner, other if leading is first else ops.invert(other)), first, second
        if b in self._made and a in self._made[b][1:]:
            inner, first, second = self._made[b]
            return ops.branch(condition, yes if a is first else no, inner), first, second
        if a in self._made and b in self._made[a][1:]:
            inner, first, second = self._made[a]
            return ops.branch(condition, inner, yes if b is first else no), first, second
        return condition, a, b


def chosen_outcome(choose: Callable[[Node, Node], Node], a: Outcome, b: Outcome) -> Outcome:
    passed = scalar(False, torch.bool)
    if a.outputs is None or b.outputs is None:
        outputs = b.outputs if a.outputs is None else a.outputs
    else:
        outputs = [choose(x, y) for x, y in zip(a.outputs, b.outputs, strict=True)]
    reasons = {**a.failures, **b.failures}
    failures = {why: choose(a.failures.get(why, passed), b.failures.get(why, passed)) for why in reasons}
    none = sizes.node(0)
    turns = {line: choose(a.turns.get(line, none), b.turns.get(line, none)) for line in a.turns | b.turns}
    return Outcome(outputs, failures, turns)


class _Merger:
    def __init__(self, condition: Node, line: SourceLine, depth: int, ages: _Ages) -> None:
        self._condition, self._line, self._depth, self._ages = condition, line, depth, ages
        memo = Memo()
        self.join, self._on_shared = memo.remembering(self._join), memo.remembering(self._rebuilt_on_shared)
        self._shared_for: dict[tuple[Node, bool], Node] = {}  # by a node and its side, where the two are equal

    def _join(self, a: Node, b: Node) -> Node:
        if a is b:
            return a
        require_room_for_nodes(self._line)
        if self._are_one_step(a, b):
            return self._shared(a, b)
        sides = [self._on_shared(x, side) if self._follows_layer(x) else x for x, side in ((a, True), (b, False))]
        return ops.branch(self._condition, *sides)

    def _is_own_value(self, x: Node) -> bool:
        return x.is_float and bool(x.inputs) and not self._is_earlier(x)

    def _is_earlier(self, x: Node) -> bool:
        return self._ages.of(x) <= self._depth

    def _follows_layer(self, x: Node) -> bool:
        return self._ages.of_last_layer(x) > self._depth

    def _rebuilt_on_shared(self, x: Node, side: bool) -> Node:
        """Else one step that differs in each block of a network would keep a copy of all of it for each side."""
        if (x, side) in self._shared_for or not self._is_own_value(x):
            return self._shared_for.get((x, side), x)
        inputs = [self._on_shared(given, side) for given in x.inputs]
        with at(x.line):
            return remake(x, inputs, x.shape)

    def _are_one_step(self, a: Node, b: Node) -> bool:
        if a.is_constant or self._is_earlier(a) or self._is_earlier(b):
            return False
        if (a.op, a.attrs, len(a.inputs)) != (b.op, b.attrs, len(b.inputs)) or a.op is prims.INPUT:
            return False
        if (
            a.op is prims.BRANCH and a.inputs[0] is not b.inputs[0]
        ):  # two chains of choices would be zipped at each fork
            return False
        return _interchangeable(a, b) and all(map(_interchangeable, a.inputs, b.inputs))

    def _shape(self, a: Node, b: Node) -> list[Size]:
        pairs = zip(a.shape, b.shape, strict=True)
        return [m if m == n else self.join(sizes.node(m), sizes.node(n)) for m, n in pairs]

    def _shared(self, a: Node, b: Node) -> Node:
        pairs = list(zip(a.inputs, b.inputs, strict=True))
        joined = {pair: self.join(*pair) for pair in sorted(pairs, key=lambda pair: pair[0].serial)}
        shape = self._shape(a, b)
        with at(a.line):
            result = remake(a, [joined[pair] for pair in pairs], shape)
        if a.is_static and a.shape == b.shape:
            self._shared_for[a, True] = self._shared_for[b, False] = result
        return result
