"""Branches that eager takes for a whole batch at once, as `if mask.all()` is. The file takes them for each item.

That is the same where both sides give an item the same result. After: a check of that, wherever another item could
turn the decision.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.rewrites.analysis.guards import all_hold, find_guards
from stillgraph.rewrites.batching.owners import PLACE, Owners, are_shared, bits_of
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, at, scalar
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program

Trend = int | None  # more items can only raise it (1), only lower it (-1), do not change it (0), or may do either
DISPUTED = "the other items of a batch can make eager take the other side here, which gives another result"
_ROUNDING = 1e-5  # of the largest entry. The sides may compute one value in two ways
_GROWING, _SHRINKING = (prims.OR, prims.MAXIMUM), (prims.AND, prims.MINIMUM)


def trends(owners: Mapping[Node, Owners]) -> Callable[[Node], Trend]:
    """For the integers and truth values of a graph on two items."""

    def trend(node: Node) -> Trend:
        if not are_shared(owners[node]).any():
            return None if bits_of(owners[node]) & PLACE else 0
        if any(x.is_float for x in node.inputs):  # one NaN turns any comparison
            return None
        if node.op is prims.EQ:
            return _of_equality(node, known)
        if node.has(Trait.MOVING):
            return known(node.inputs[0]) if all(known(x) == 0 for x in node.inputs[1:]) else None
        signs = _signs(node)
        if signs is None or None in (given := list(map(known, node.inputs))):
            return None
        moving: set[Trend] = {sign * own for sign, own in zip(signs, given, strict=True) if own}
        across = (
            _across_items(node)
            if sum(bool(bits_of(owners[x])) for x in node.inputs) > 1 or node.has(Trait.REDUCING)
            else 0
        )
        moving |= {across} if across != 0 else set()
        return moving.pop() if len(moving) == 1 else None

    known: Callable[[Node], Trend] = Memo().remembering(trend)
    return known


def _signs(node: Node) -> list[int] | None:
    """How the node follows each of its inputs."""
    if node.op in (prims.LT, prims.LE, prims.NOT):
        return [-1, 1][: len(node.inputs)]
    if node.op is prims.CAST:
        return [1] if node.inputs[0].bounds[0] >= 0 else None
    return None if _across_items(node) is None else [1] * len(node.inputs)


def _across_items(node: Node) -> Trend:
    """What it does to the result if its operands are those of several items."""
    kind, is_positive = node.attrs.get("kind"), all(x.bounds[0] >= 0 for x in node.inputs)
    if node.op in _SHRINKING or (node.op is prims.REDUCE and kind == "min"):
        return -1
    if node.op is prims.POLYNOMIAL:
        is_positive &= all(factor > 0 and len(atoms) <= 1 for factor, atoms in node.attrs["terms"])
    is_sum = node.op in (prims.ADD, prims.POLYNOMIAL, prims.COUNT, prims.SIZE) or kind == "sum"
    return 1 if node.op in _GROWING or (node.op is prims.REDUCE and kind == "max") or (is_sum and is_positive) else None


def _of_equality(node: Node, trend: Callable[[Node], Trend]) -> Trend:
    for x, other in (node.inputs, node.inputs[::-1]):
        if other.is_constant and other.bounds[0] == other.bounds[1] == x.bounds[0]:
            return None if (own := trend(x)) is None else -own
        summed = x.inputs[0] if x.op is prims.REDUCE and x.attrs["kind"] == "sum" and not x.rank else None
        if summed and summed.bounds == (0, 1) and sizes.node(sizes.product(summed.shape)) is other:
            return -1 if trend(summed) == 0 else None  # `mask.sum() == mask.numel()`
    return None


def with_checks(program: Program, decisions: Mapping[SourceLine, Trend]) -> Program:
    """`program` is for one item."""
    guards, failures = find_guards(program.outputs if decisions else []), dict(program.failures)
    for node, guard in guards.items():
        if node.op is prims.BRANCH and node.line in decisions:
            (condition, a, b), trend = node.inputs, decisions[node.line]
            with at(node.line):
                may_turn = {1: ops.invert(condition), -1: condition}.get(trend or 0, scalar(True, torch.bool))
                failed = functools.reduce(ops.both, [all_hold(guard, guards, lambda x: x), may_turn, _differ(a, b)])
                reason = Reason(LimitKind.RANGE, node.line, DISPUTED)
                failures[reason] = ops.either(failures[reason], failed) if reason in failures else failed
    return dataclasses.replace(program, failures=failures)


def _differ(a: Node, b: Node) -> Node:
    for plain, masked in ((a, b), (b, a)):  # a mask is smaller than the scores, and all layers share it
        if masked.op is prims.WHERE and masked.inputs[1] is plain and masked.shape == plain.shape:
            return ops.any_of(ops.invert(masked.inputs[0]))
        if masked.op is prims.ADD and masked.inputs[0] is plain and masked.shape == plain.shape:
            return ops.any_of(ops.invert(ops.eq(masked.inputs[1], 0)))
    found = scalar(False, torch.bool)
    for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
        if m != n:
            found = ops.either(found, ops.invert(sizes.equal(m, n)))
            a, b = (ops.narrow(x, axis, 0, sizes.minimum(m, n)) for x in (a, b))
    same = ops.eq(a, b)
    if a.is_float:
        magnitude = ops.pointwise(prims.ABS, a)
        finite = ops.where(ops.lt(magnitude, torch.finfo(a.dtype).max / 2), magnitude, 0)
        room = ops.mul(ops.reduce(finite, "max", range(a.rank)), _ROUNDING)
        are_nan = ops.invert(ops.either(ops.eq(a, a), ops.eq(b, b)))
        same = functools.reduce(ops.either, [same, ops.le(ops.pointwise(prims.ABS, ops.sub(a, b)), room), are_nan])
    return ops.either(found, ops.any_of(ops.invert(same)))
