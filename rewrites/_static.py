"""From a captured program to a static one, with its counts, `exact` and `needed`."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _rules  # noqa: F401  (registers the rules)
from stillgraph.rewrites._batching import batch_loops
from stillgraph.rewrites._capacity import Limit, Planner, Slots, macs_of, plan_sizes, sources_of
from stillgraph.rewrites._filters import fuse_filters
from stillgraph.rewrites._folding import fold_into_convolutions
from stillgraph.rewrites._graph import Node, Program, constant, current, order, scalar
from stillgraph.rewrites._guards import find_guards, guarded
from stillgraph.rewrites._layouts import simplify_layouts
from stillgraph.rewrites._narrowing import narrow_integers
from stillgraph.rewrites._nms import expand_nms
from stillgraph.rewrites._padding import Padder
from stillgraph.rewrites._pyramids import merge_pyramids
from stillgraph.rewrites._selecting import select_early
from stillgraph.rewrites._sites import NOWHERE, Site
from stillgraph.rewrites._tails import keep_tails
from stillgraph.rewrites._topk import count_among_best, split_topk
from stillgraph.rewrites._wide_integers import keep_integers_exact

_REPORTED = {"nonzero": "filters", "nms_count": "NMS calls", "size": "sizes read from data"}


@dataclass
class StaticProgram:
    inputs: list[Node]
    outputs: list[Node]  # zero past their counts
    axes: list[list[int | None]]  # for each axis of each output, its place in `counts`
    counts: list[Node]
    exact: Node
    needed: Node
    limits: list[Limit]
    branches: list[Site]
    sides_taken: Node | None  # [branches, 2]
    rewritten: dict[str, int]
    holders: dict[Node, Node]  # for a captured node, the static one that holds it

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *self.counts, self.exact, self.needed]

    def mapped(self, new: dict[Node, Node]) -> StaticProgram:
        return dataclasses.replace(
            self,
            outputs=[new[x] for x in self.outputs],
            counts=[new[x] for x in self.counts],
            exact=new[self.exact],
            needed=new[self.needed],
            sides_taken=self.sides_taken and new[self.sides_taken],
            holders=_followed(self.holders, new),
        )


def make_static(
    captured: Program, planner: Planner, max_topk: int | None = None, prefers_int32: bool = False
) -> StaticProgram:
    program, current_of = expand_nms(captured, planner)
    for rewrite in (fuse_filters, keep_tails, merge_pyramids):
        program, new = rewrite(program)
        current_of = _followed(current_of, new)
    plan = plan_sizes(program.roots, planner, {new: old for old, new in current_of.items()})
    planner.check_requests()
    padder = Padder(plan)
    padder.run(program.roots)
    _add_costs(program, plan, padder, planner)

    current().site = NOWHERE
    demands = _demands(program, plan, padder, planner)
    limits = list(planner.limits.values())
    needed = ops.stack([demands[limit.name] for limit in limits], 0) if limits else ops.full([0], 0, torch.int64)
    capacities = constant(torch.tensor([limit.capacity for limit in limits], dtype=torch.int64))
    exact = ops.invert(ops.any_of(ops.lt(capacities, needed))) if limits else scalar(True, torch.bool)

    lengths = list(dict.fromkeys(n for x in program.outputs for n in x.shape if isinstance(n, Node)))
    kinds = Counter(_REPORTED.get(node.op) for node in order(captured.roots))
    sides = _sides_taken(program, padder)
    static = StaticProgram(
        inputs=program.inputs,
        outputs=[padder.filled(output, 0) for output in program.outputs],
        axes=[[None if isinstance(n, int) else lengths.index(n) for n in x.shape] for x in program.outputs],
        counts=[ops.reshape(padder[length], [1]) for length in lengths],
        exact=exact,
        needed=needed,
        limits=limits,
        branches=list(sides),
        sides_taken=ops.stack(list(sides.values()), 0) if sides else None,
        rewritten={kind: times for kind, times in kinds.items() if kind},
        holders=_followed(current_of, padder.static),
    )
    passes: list[Callable[[Sequence[Node]], dict[Node, Node]]] = [
        count_among_best,
        functools.partial(split_topk, max_topk=max_topk),
        fold_into_convolutions,
        batch_loops,
        select_early,
        simplify_layouts,
        keep_integers_exact,
    ]
    for tune in passes + [narrow_integers] * prefers_int32:
        static = static.mapped(tune([*static.roots, *filter(None, [static.sides_taken])]))
    return static


def _followed(first: dict[Node, Node], then: dict[Node, Node]) -> dict[Node, Node]:
    return {old: then[new] for old, new in first.items() if new in then}


def _demands(program: Program, plan: dict[Node, Slots], padder: Padder, planner: Planner) -> dict[str, Node]:
    """What an input asks of each limit. A failed check asks 1 of a limit of 0."""
    asked: dict[str, list[Node]] = {}
    for name, needed in program.demands:
        asked.setdefault(name, []).append(padder[needed])
    guards = find_guards(program.roots)
    for source, slots in plan.items():
        needed = slots.reported(padder.unclamped[source])
        guard = [(padder[condition], side) for condition, side in guards[source]]
        asked.setdefault(slots.name, []).append(guarded(needed, guard))
    for reason, failed in program.failures.items():
        if padder[failed].bounds[1]:
            name = planner.name(reason.kind, reason.site)
            limit = planner.limits.setdefault(name, Limit(name, reason.kind, reason.site))
            if reason.message not in limit.message:
                limit.message = f"{limit.message}, or {reason.message}" if limit.message else reason.message
            asked.setdefault(name, []).append(ops.cast(padder[failed], torch.int64))
    return {name: ops.reduce(ops.stack(values, 0), "max", [0]) for name, values in asked.items()}


def _sides_taken(program: Program, padder: Padder) -> dict[Site, Node]:
    """For each line that chooses between results, whether this input takes its one side, and its other."""
    turns: dict[Site, dict[Node, None]] = {}
    for node, guard in find_guards(program.outputs).items():
        if node.op == "select":
            condition = padder[node.inputs[0]]
            reached = [
                padder[c] if side else ops.invert(padder[c]) for c, side in sorted(guard, key=lambda g: g[0].serial)
            ]
            taken = functools.reduce(ops.both, reached, ops.stack([condition, ops.invert(condition)], 0))
            turns.setdefault(node.site, {})[taken] = None
    return {site: functools.reduce(ops.either, taken) for site, taken in reversed(turns.items())}


def _add_costs(program: Program, plan: dict[Node, Slots], padder: Padder, planner: Planner) -> None:
    for node in order(program.roots):
        if macs := macs_of(node, padder.capacity):
            for name in {plan[source].name for source in sources_of(node)}:
                planner.limits[name].macs += macs
