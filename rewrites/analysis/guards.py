"""Which branches lead to a node. A limit counts only where its side of each branch is taken."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order, scalar

Guard = frozenset[tuple[Node, bool]]


def find_guards(roots: Sequence[Node]) -> dict[Node, Guard]:
    """For each node, the conditions that all of its uses have in common."""
    guards: dict[Node, Guard] = {root: frozenset() for root in roots}
    for node in reversed(order(roots)):
        for place, need in enumerate(node.needs):
            guard = guards[node]
            if node.op is prims.BRANCH and place in (1, 2):
                guard = guard | {(node.inputs[0], place == 1)}
            guards[need] = guards[need] & guard if need in guards else guard
    return guards


def guarded(value: Node, guard: Sequence[tuple[Node, bool]]) -> Node:
    """`value` where all conditions are as given, else zero."""
    zero = scalar(0, value.dtype)
    for condition, side in sorted(guard, key=lambda literal: -literal[0].serial):
        value = ops.branch(condition, value, zero) if side else ops.branch(condition, zero, value)
    return value


def all_hold(guard: Guard, guards: Mapping[Node, Guard], holder: Callable[[Node], Node]) -> Node:
    """On the `holder` of each condition. The outermost comes first, so that nested guards share their work."""
    literals = sorted(guard, key=lambda literal: (len(guards[literal[0]]), literal[0].serial))
    met = (holder(condition) if side else ops.invert(holder(condition)) for condition, side in literals)
    return functools.reduce(ops.both, met, scalar(True, torch.bool))
