"""Makes a linear assignment a fixed number of the steps that SciPy takes.

Before: `assignment(costs)`. After: steps of a search for shortest augmenting paths (Crouse, 2016), each of which
reaches one more column. Their number is a limit. A row whose best column is free takes one step, so a tracker needs
about one for each of its matches.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, at, order, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import Planner, asked_for

_FEWEST_STEPS, _STEPS_A_ROW = 64, 4


@graph_pass(requires=Stage.CAPTURED)
def expand_assignments(program: Program, context: Context) -> Program:
    calls = [node for node in order(program.roots) if node.op is prims.ASSIGNMENT]
    if not calls:
        return program
    guards, new, demands, planner = find_guards(program.roots), dict[Node, Node](), [], context.planner
    chosen = {call: _choose_steps(call, planner) for call in calls}
    for call in calls:
        new = transform([*call.inputs, *(condition for condition, _ in guards[call])], given=new)
        steps = planner.settled(*chosen[call])
        with at(call.line):
            new[call], needed = _assigned(new[call.inputs[0]], steps.capacity)
            literals = [(new[condition], side) for condition, side in guards[call]]
            demands.append((steps.site, guarded(steps.reported(needed), literals)))
    result = program.mapped(transform(program.roots, given=new))
    return dataclasses.replace(result, demands=[*result.demands, *demands])


def _choose_steps(call: Node, planner: Planner) -> tuple[str, int, int]:
    (costs,), site = call.inputs, planner.site_for(LimitKind.ASSIGNMENT, call.line)
    rows = max(min(map(sizes.high, costs.shape)), 1)
    enough, asked = rows * (rows + 1) // 2, asked_for(planner.requested, site, call.line)
    seen = [min(value.shape) for sample in planner.samples for value in sample()(costs) if value is not None]
    steps = min(asked or max(_FEWEST_STEPS, _STEPS_A_ROW * max(seen, default=0)), enough)
    origin = "proven" if steps == enough else "user" if asked else "samples" if seen else "floor"
    return site, planner.record(site, LimitKind.ASSIGNMENT, call.line, steps, origin), enough


def _assigned(costs: Node, steps: int) -> tuple[Node, Node]:
    """The column of each row, and the steps that it needs. SciPy searches from the shorter side."""
    height, width = costs.shape
    if 0 in costs.shape:
        return ops.full([height], -1, torch.int64), sizes.node(0)
    is_tall, slots = sizes.less(width, height), min(sizes.high(height), sizes.high(width), steps)
    rows, columns = sizes.minimum(height, width), sizes.maximum(height, width)
    short, long = ops.unsqueeze(ops.iota(slots), 1), ops.iota(columns)
    down, across = (
        _within(ops.where(is_tall, *pair), size) for pair, size in (((long, short), height), ((short, long), width))
    )
    search = _Search.start(ops.gather(ops.flatten(costs), ops.add(ops.mul(down, sizes.node(width)), across), 0), rows)
    for _ in range(steps):
        search = search.step()
    owners = ops.where(search.is_stuck, -1, search.owners)
    taken = ops.reduce(ops.where(ops.eq(owners, short), long, -1), "max", [1])
    places = ops.iota(height)
    found = ops.where(
        is_tall, ops.gather(owners, _within(places, columns), 0), ops.gather(taken, _within(places, slots), 0)
    )
    left = ops.where(search.is_stuck, 0, ops.maximum(ops.sub(sizes.node(rows), search.root), 0))
    found = ops.where(ops.eq(sizes.node(width), 0), -1, ops.maximum(found, -1))
    return found, ops.add(search.steps, ops.minimum(left, 1))


def _within(index: Node, size: Size) -> Node:
    return ops.maximum(ops.minimum(index, sizes.node(sizes.sub(size, 1))), 0)


@dataclass(frozen=True)
class _Search:
    """The state between two steps, with an entry for each row or for each column."""

    costs: Node
    rows: Size  # that are real
    root: Node  # the row that is to get a column
    row: Node  # from which this step goes on
    distance: Node  # of that row
    steps: Node
    is_stuck: Node  # a row has no column of finite cost
    row_prices: Node
    row_distances: Node  # NaN for those that are not reached
    ancestors: Node  # for each reached row, a mask of the rows on its path
    prices: Node
    owners: Node  # -1 for a free column
    distances: Node
    parents: Node
    queue: Node  # SciPy's order of the columns that are not reached yet, which breaks ties; -1 for the others

    @staticmethod
    def start(costs: Node, rows: Size) -> _Search:
        slots, columns = costs.shape
        zero, dtype = sizes.node(0), costs.dtype
        return _Search(
            costs=costs,
            rows=rows,
            root=zero,
            row=zero,
            distance=ops.full((), 0, dtype),
            steps=zero,
            is_stuck=ops.full((), False, torch.bool),
            row_prices=ops.full([slots], 0, dtype),
            row_distances=ops.full([slots], torch.nan, dtype),
            ancestors=ops.full([slots, slots], 0, torch.int32),
            prices=ops.full([columns], 0, dtype),
            owners=ops.full([columns], -1, torch.int64),
            distances=ops.full([columns], torch.inf, dtype),
            parents=ops.full([columns], 0, torch.int64),
            queue=_first_queue(columns),
        )

    def step(self) -> _Search:
        slots, columns = self.costs.shape
        row, is_active = _within(self.row, slots), ops.lt(self.root, sizes.node(self.rows))
        is_row = ops.eq(ops.iota(slots), row)
        row_distances = ops.where(is_row, self.distance, self.row_distances)
        by_row = ops.sub(ops.add(ops.gather(self.costs, row, 0), self.distance), ops.gather(self.row_prices, row, 0))
        offers, is_open = ops.sub(by_row, self.prices), ops.le(0, self.queue)
        is_better = ops.both(is_open, ops.lt(offers, self.distances))
        distances, parents = ops.where(is_better, offers, self.distances), ops.where(is_better, row, self.parents)

        # Of the nearest columns, SciPy takes the last that is free, and else the first.
        lowest = ops.reduce(ops.where(is_open, distances, torch.inf), "min", [0])
        is_free = ops.lt(self.owners, 0)
        ranks = ops.where(is_free, self.queue, ops.sub(-1, self.queue))
        ranks = ops.where(ops.both(is_open, ops.eq(distances, lowest)), ops.cast(ranks, torch.float32), -torch.inf)
        column = ops.squeeze(ops.argmax(ranks, 0), 0)
        is_column, owner = ops.eq(ops.iota(columns), column), ops.gather(self.owners, column, 0)
        is_last = ops.eq(self.queue, ops.reduce(self.queue, "max", [0]))
        queue = ops.where(is_column, -1, ops.where(is_last, ops.gather(self.queue, column, 0), self.queue))

        is_done = ops.lt(owner, 0)
        is_assigned = ops.both(is_done, is_active)
        parent = ops.gather(parents, column, 0)
        path = ops.where(ops.eq(ops.iota(slots), parent), 1, ops.gather(self.ancestors, parent, 0))
        is_on_path = ops.both(ops.invert(is_free), ops.lt(0, ops.gather(path, ops.maximum(self.owners, 0), 0)))
        root = ops.add(self.root, ops.cast(is_assigned, torch.int64))
        following = ops.where(is_done, root, owner)
        is_following = ops.unsqueeze(ops.eq(ops.iota(slots), following), 1)
        is_reached = ops.eq(row_distances, row_distances)
        row_gains = ops.where(ops.both(is_done, is_reached), ops.sub(lowest, row_distances), 0)
        losses = ops.where(ops.both(is_done, ops.lt(queue, 0)), ops.sub(lowest, distances), 0)
        return dataclasses.replace(
            self,
            root=root,
            row=following,
            distance=ops.where(is_done, 0, lowest),
            steps=ops.add(self.steps, ops.cast(is_active, torch.int64)),
            is_stuck=ops.either(self.is_stuck, ops.both(is_active, ops.eq(lowest, torch.inf))),
            row_prices=ops.add(self.row_prices, row_gains),
            row_distances=ops.where(is_done, torch.nan, row_distances),
            ancestors=ops.where(is_following, ops.where(is_done, 0, path), self.ancestors),
            prices=ops.sub(self.prices, losses),
            owners=ops.where(ops.both(is_assigned, ops.either(is_column, is_on_path)), parents, self.owners),
            distances=ops.where(is_done, torch.inf, distances),
            parents=parents,
            queue=ops.where(is_done, _first_queue(columns), queue),
        )


def _first_queue(columns: Size) -> Node:
    return ops.sub(sizes.node(sizes.sub(columns, 1)), ops.iota(columns))
