"""Joins the results of a branch's two sides, choosing between them as early as possible.

Before: `select(c, head(a), head(b))`. After: `head(select(c, a, b))`.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, Size, current, remake, scalar
from stillgraph.rewrites._sites import Reason


@dataclass
class Outcome:
    outputs: list[Node] | None  # None where eager raises, or the path is not in the graph
    failures: dict[Reason, Node]

    @property
    def nodes(self) -> list[Node]:
        return [*(self.outputs or ()), *self.failures.values()]

    def mapped(self, new: Mapping[Node, Node]) -> Outcome:
        outputs = None if self.outputs is None else [new[output] for output in self.outputs]
        return Outcome(outputs, {reason: new[failed] for reason, failed in self.failures.items()})

    def after(self, failures: list[tuple[Reason, Node]]) -> Outcome:
        joined = dict(self.failures)
        for reason, failed in failures:
            known = joined.get(reason)
            joined[reason] = failed if known in (None, failed) else ops.either(failed, known)
        return Outcome(self.outputs, joined)


def failure(reason: Reason) -> Outcome:
    return Outcome(None, {reason: scalar(True, torch.bool)})


def merge(condition: Node, a: Outcome, b: Outcome, before: Container[Node]) -> Outcome:
    """`a` where `condition` holds, else `b`. `before` has the nodes from before the branch."""
    merger, passed = _Merger(condition, before), scalar(False, torch.bool)
    if a.outputs is None or b.outputs is None:
        outputs = b.outputs if a.outputs is None else a.outputs
    else:
        outputs = [merger.join(x, y) for x, y in zip(a.outputs, b.outputs, strict=True)]
    failures = {
        reason: merger.join(a.failures.get(reason, passed), b.failures.get(reason, passed))
        for reason in {**a.failures, **b.failures}
    }
    return Outcome(outputs, failures)


def _interchangeable(a: Node, b: Node) -> bool:
    if a is b:
        return True
    if a.is_constant and b.is_constant:  # other weights or indices mean another part of the model
        return False
    same_kind = [
        m == n or (isinstance(m, Node) and isinstance(n, Node)) for m, n in zip(a.shape, b.shape, strict=False)
    ]
    return a.dtype == b.dtype and a.rank == b.rank and all(same_kind)


class _Merger:
    def __init__(self, condition: Node, before: Container[Node]) -> None:
        self._condition, self._before, self._site = condition, before, current().site
        self._joined: dict[tuple[Node, Node], Node] = {}

    def join(self, a: Node, b: Node) -> Node:
        if a is b:
            return a
        if (a, b) not in self._joined:
            self._joined[a, b] = self._shared(a, b) if self._are_one_step(a, b) else self._selected(a, b)
        return self._joined[a, b]

    def _are_one_step(self, a: Node, b: Node) -> bool:
        if a.is_constant or a in self._before or b in self._before:
            return False
        if (a.op, a.attrs, len(a.inputs)) != (b.op, b.attrs, len(b.inputs)) or a.op == "input":
            return False
        return _interchangeable(a, b) and all(map(_interchangeable, a.inputs, b.inputs))

    def _shape(self, a: Node, b: Node) -> list[Size]:
        pairs = zip(a.shape, b.shape, strict=True)
        return [m if m == n else self.join(sizes.node(m), sizes.node(n)) for m, n in pairs]

    def _shared(self, a: Node, b: Node) -> Node:
        inputs = [self.join(x, y) for x, y in zip(a.inputs, b.inputs, strict=True)]
        shape = self._shape(a, b)
        current().site = a.site
        return remake(a, inputs, shape)

    def _selected(self, a: Node, b: Node) -> Node:
        current().site = self._site
        return ops.select(self._condition, a, b)
