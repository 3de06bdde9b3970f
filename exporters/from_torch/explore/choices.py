"""Joins the results of a branch's two sides, choosing between them as early as possible.

Before: `select(c, head(a), head(b))`. After: `head(select(c, a, b))`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason
from stillgraph.exporters.from_torch.explore.budget import require_room_for_nodes
from stillgraph.rewrites.analysis.network import is_weighted
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, at, make, remake, scalar
from stillgraph.rewrites.ir.primitives.record import Primitive

Chooser = Callable[[Sequence[Node], Sequence[Node]], list[Node]]
_MASKING = {prims.ADD: -0.0, prims.MUL: 1.0}  # with the mask that changes no bit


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
    return a.dtype == b.dtype and a.rank == b.rank and all(map(_are_one_axis, a.shape, b.shape))


def _are_one_axis(m: Size, n: Size) -> bool:
    """An operator that takes a size from the data on one side takes a choice of sizes. One of 1 may broadcast."""
    return m == n or (isinstance(m, Node) and n not in (0, 1)) or (isinstance(n, Node) and m not in (0, 1))


def _spread(mask: Node, x: Node, axes: Container[int]) -> Node:
    """With the rank of `x`, and with its sizes on these axes, which count from the end."""
    return ops.expand(mask, [x.shape[axis] if axis in axes else 1 for axis in range(-x.rank, 0)])


class _Ages:
    """The depth of the point before which each node was built. What the fold builds is later than all."""

    def __init__(self, first_built: Mapping[Node, int]) -> None:
        self._first_built = first_built
        self.of_last_layer = Memo().remembering(self._of_last_layer)

    def of(self, x: Node) -> float:
        return self._first_built.get(x, math.inf)

    def built_after(self, depth: int, values: Sequence[Node]) -> set[Node]:
        """What these values need from after the point of that depth."""
        later, todo = set(), list(values)
        while todo:
            if (node := todo.pop()) not in later and self.of(node) > depth:
                later.add(node)
                todo += node.needs
        return later

    def _of_last_layer(self, x: Node) -> float:
        if is_weighted(x):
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

    def between(self, condition: Node, line: SourceLine, depth: int) -> Chooser:
        """Gives each first value where the condition holds, else the second. Nodes from before stay as they are.

        Where that would leave a layer beside its shared copy, each side keeps its own for the pass `share_layers`.
        """

        def choose(first: Sequence[Node], second: Sequence[Node], shares_layers: bool = True) -> list[Node]:
            mergers: dict[Node, _Merger] = {}
            results = []
            with at(line):
                for pair in zip(first, second, strict=True):
                    holds, a, b = self._flattened(condition, *pair)
                    if holds not in mergers:
                        mergers[holds] = _Merger(holds, line, depth, self._ages, shares_layers)
                    results.append(result := mergers[holds].join(a, b))
                    if result is not a and result is not b:
                        self._made[result] = holds, a, b
            replaced = {layer for merger in mergers.values() for layer in merger.replaced_layers}
            if replaced and not replaced.isdisjoint(self._ages.built_after(depth, results)):
                return choose(first, second, shares_layers=False)
            return results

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


def chosen_outcome(choose: Chooser, a: Outcome, b: Outcome) -> Outcome:
    passed, none = scalar(False, torch.bool), sizes.node(0)
    reasons, loops = {**a.failures, **b.failures}, a.turns | b.turns
    outputs = b.outputs if a.outputs is None else a.outputs
    are_both = a.outputs is not None and b.outputs is not None

    def values(side: Outcome) -> list[Node]:
        results = side.outputs if side.outputs and are_both else []
        return [*results, *(side.failures.get(x, passed) for x in reasons), *(side.turns.get(x, none) for x in loops)]

    chosen = iter(choose(values(a), values(b)))
    outputs = [next(chosen) for _ in outputs] if outputs and are_both else outputs
    return Outcome(outputs, {why: next(chosen) for why in reasons}, {line: next(chosen) for line in loops})


class _Merger:
    def __init__(self, condition: Node, line: SourceLine, depth: int, ages: _Ages, shares_layers: bool) -> None:
        self._condition, self._line, self._depth, self._ages = condition, line, depth, ages
        self._shares_layers, self.replaced_layers = shares_layers, set[Node]()
        self.join = Memo().remembering(self._join)

    def _join(self, a: Node, b: Node) -> Node:
        if a is b:
            return a
        require_room_for_nodes(self._line)
        may_share = self._shares_layers or not self._follows_layer(a)
        if may_share and (pair := (a, b) if self._are_one_step(a, b) else self._both_masked(a, b)):
            return self._shared(*pair)
        return ops.branch(self._condition, a, b)

    def _both_masked(self, a: Node, b: Node) -> tuple[Node, Node] | None:
        """Both in one form, where they differ in a mask that is added or multiplied, and that one may lack."""
        if not self._follows_layer(a) or not self._follows_layer(b):
            return None
        for op, neutral in _MASKING.items():
            for (x, first), (y, second) in itertools.product(self._as_masked(a, op), self._as_masked(b, op)):
                masks = list(filter(None, (first, second)))
                if masks and (x is y or self._are_one_step(x, y)):
                    varying = {axis for mask in masks for axis in range(-mask.rank, 0) if mask.shape[axis] != 1}
                    made = [
                        make(op, [z, _spread(mask or scalar(neutral, z.dtype), z, varying)], z.shape, z.dtype)
                        for z, mask in ((x, first), (y, second))
                    ]
                    return made[0], made[1]
        return None

    def _as_masked(self, x: Node, op: Primitive) -> list[tuple[Node, Node | None]]:
        if x.op is not op or x.inputs[0].shape != x.shape or self._follows_layer(mask := x.inputs[1]):
            return [(x, None)]
        fits = all(own in (1, size) for own, size in zip(mask.shape[::-1], x.shape[::-1], strict=False))
        return [(x.inputs[0], mask), (x, None)] if fits and not mask.is_constant else [(x, None)]

    def _is_earlier(self, x: Node) -> bool:
        return self._ages.of(x) <= self._depth

    def _follows_layer(self, x: Node) -> bool:
        return self._ages.of_last_layer(x) > self._depth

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
        self.replaced_layers |= {a, b} if is_weighted(a) else set()
        with at(a.line):
            return remake(a, [joined[pair] for pair in pairs], shape)
