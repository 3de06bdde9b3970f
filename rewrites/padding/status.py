"""Builds what a static program tells besides its outputs: counts, `exact`, `needed` and the sides taken."""

from __future__ import annotations

import functools

import torch

from stillgraph._base.lines import SourceLine
from stillgraph.rewrites.analysis.guards import all_hold, find_guards
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant, scalar
from stillgraph.rewrites.ir.program import Program, Status
from stillgraph.rewrites.padding.padder import Padder
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner, Slots

_MANY_TURNS = 8


def status_of(program: Program, plan: dict[Node, Slots], padder: Padder, planner: Planner) -> Status:
    demands = _demands(program, plan, padder, planner)
    limits = list(planner.limits.values())
    needed = ops.stack([demands[limit.site] for limit in limits], 0) if limits else ops.full([0], 0, torch.int64)
    capacities = constant(torch.tensor([limit.capacity for limit in limits], dtype=torch.int64))
    exact = ops.invert(ops.any_of(ops.lt(capacities, needed))) if limits else scalar(True, torch.bool)
    lengths = list(dict.fromkeys(n for x in program.outputs for n in x.shape if isinstance(n, Node)))
    sides = _sides_taken(program, padder)
    return Status(
        axes=[[None if isinstance(n, int) else lengths.index(n) for n in x.shape] for x in program.outputs],
        counts=[ops.reshape(padder[length], [1]) for length in lengths],
        exact=exact,
        needed=needed,
        branches=list(sides),
        sides_taken=ops.stack(list(sides.values()), 0) if sides else None,
    )


def _demands(program: Program, plan: dict[Node, Slots], padder: Padder, planner: Planner) -> dict[str, Node]:
    """What an input asks of each limit. A failed check asks 1 of a limit of 0."""
    asked: dict[str, list[Node]] = {}
    for site, needed in program.demands:
        asked.setdefault(site, []).append(padder[needed])
    guards = find_guards(program.roots)
    for count, slots in plan.items():
        needed = slots.reported(padder.unclamped[count])
        reached = all_hold(guards[count], guards, padder.__getitem__)
        asked.setdefault(slots.site, []).append(ops.where(reached, needed, 0))
    for reason, failed in program.failures.items():
        if padder[failed].bounds[1]:
            site = planner.site_for(reason.kind, reason.line)
            limit = planner.limits.setdefault(site, PlannedLimit(site, reason.kind, reason.line))
            if reason.message not in limit.message:
                limit.message = f"{limit.message}, or {reason.message}" if limit.message else reason.message
            asked.setdefault(site, []).append(ops.cast(_side_by_side(padder[failed]), torch.int64))
    return {site: ops.reduce(ops.stack(values, 0), "max", [0]) for site, values in asked.items()}


def _side_by_side(failed: Node) -> Node:
    """The checks of a loop's turns come nested in each other. As a list they can be batched."""
    terms: dict[object, list[tuple[Node, Node]]] = {}
    todo, seen = [(scalar(True, torch.bool), failed)], set()
    while todo:
        reached, node = todo.pop()
        if node.op in (prims.OR, prims.WHERE) and not node.shape:
            if node in seen:  # paths that part and join again would each be listed
                return failed
            seen.add(node)
            first = node.inputs[0]
            sides = [first, ops.invert(first)] if node.op is prims.WHERE else [scalar(True, torch.bool)] * 2
            parts = zip(sides, node.inputs[-2:], strict=True)
            todo += [(ops.both(reached, side), x) for side, x in parts if x.bounds[1]]
        else:
            terms.setdefault(_outline(node), []).append((reached, node))
    if max(map(len, terms.values()), default=0) < _MANY_TURNS:
        return failed
    columns = ([ops.stack(column[::-1], 0) for column in zip(*alike, strict=True)] for alike in terms.values())
    return functools.reduce(ops.either, (ops.any_of(ops.both(*pair)) for pair in columns))


def _outline(node: Node, depth: int = 3) -> object:
    return node.op, node.line, *(_outline(x, depth - 1) for x in (node.inputs if depth else ()) if not x.is_constant)


def _sides_taken(program: Program, padder: Padder) -> dict[SourceLine, Node]:
    """For each line that chooses between results, whether this input takes its one side, and its other."""
    turns: dict[SourceLine, dict[Node, None]] = {}
    guards = find_guards(program.outputs)
    for node, guard in guards.items():
        if node.op is prims.BRANCH:
            condition = padder[node.inputs[0]]
            reached = all_hold(guard, guards, padder.__getitem__)
            taken = ops.both(ops.stack([condition, ops.invert(condition)], 0), reached)
            turns.setdefault(node.line, {})[taken] = None
    return {line: functools.reduce(ops.either, taken) for line, taken in reversed(turns.items())}
