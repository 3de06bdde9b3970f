"""Chooses the slots of each count that a shape rests on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.analysis.counts import counts_in
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, order
from stillgraph.rewrites.planning.limits import CHEAP_SLOTS, Planner, Slots

_CHEAP_ELEMENTS = 1 << 22
_CHEAP_MACS = 2 * 10**9


def plan_sizes(roots: Sequence[Node], planner: Planner, captured: Mapping[Node, Sequence[Node]]) -> dict[Node, Slots]:
    """Slots for each size that a tensor's shape rests on. `captured` leads back to nodes that samples can run."""
    bounds: dict[Node, int] = {}
    tensors: dict[Node, list[Node]] = {}
    found = Memo()
    for node in order(roots):
        for size in node.shape:
            for count, bound in counts_in(size, found).items():
                bounds[count] = max(bounds.get(count, 0), bound)
                tensors.setdefault(count, []).append(node)

    chosen = {}
    for count, bound in bounds.items():
        site = count.attrs.get("site")
        kind = LimitKind.KEPT if site else LimitKind.MASK if count.op is prims.COUNT else LimitKind.SIZE
        site = site or planner.site_for(kind, count.line)
        cheap = bound <= CHEAP_SLOTS or count not in captured or _is_cheap(tensors[count])

        def seen(sample: Evaluator, count: Node = count) -> int:
            return max((int(value) for value in sample(*captured[count]) if value is not None), default=0)

        axes = max(_guessed_sides(node, found) for node in tensors[count]) if count.op is prims.SIZE else 1
        chosen[count] = site, planner.choose(site, kind, count.line, bound, cheap, seen, axes), bound
    return {count: planner.settled(*choice) for count, choice in chosen.items()}


def _guessed_sides(node: Node, found: Memo) -> int:
    sides = {frozenset(x for x in counts_in(size, found) if x.op is prims.SIZE) for size in node.shape}
    return len(sides - {frozenset()})


def _is_cheap(tensors: list[Node]) -> bool:
    largest = max(math.prod(map(sizes.high, node.shape)) for node in tensors)
    return largest <= _CHEAP_ELEMENTS and sum(map(macs_of, tensors)) <= _CHEAP_MACS
