"""Which branches lead to a node. A limit counts only where its side of each branch is taken."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order, scalar

Guard = frozenset[tuple[Node, bool]]


def find_guards(roots: Sequence[Node], with_parts: bool = False) -> dict[Node, Guard]:
    """For each node, the conditions that all of its uses have in common; `with_parts`, also `a` of `a and b`."""
    guards: dict[Node, Guard] = {root: frozenset() for root in roots}
    for node in reversed(order(roots)):
        for place, need in enumerate(node.needs):
            guard = guards[node]
            if node.op is prims.BRANCH and place in (1, 2):
                guard = guard.union(
                    _implied(node.inputs[0], place == 1) if with_parts else [(node.inputs[0], place == 1)]
                )
            guards[need] = guards[need] & guard if need in guards else guard
    return guards


def _implied(condition: Node, side: bool) -> Iterator[tuple[Node, bool]]:
    while True:
        yield condition, side
        if condition.op is prims.NOT:
            condition, side = condition.inputs[0], not side
            continue
        choice, *values = condition.inputs if condition.op is prims.BRANCH else [condition]
        possible = [x for x in values if x.bounds[0] <= side <= x.bounds[1]]
        if len(possible) != 1:
            return
        yield from _implied(choice, possible[0] is values[0])
        if (condition := possible[0]).is_constant:
            return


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
