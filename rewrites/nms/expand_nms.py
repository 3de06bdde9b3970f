"""Makes NMS a fixed number of matrix rounds.

Before: `nms(boxes, scores)`, a list of data-dependent length.
After: the best N boxes by score, a mask of those that survive a fixed number of rounds, and its true places.
The cut to N and the number of rounds are limits.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind
from stillgraph._base.targets import Target
from stillgraph.rewrites.analysis.cost import MACS_AN_ENTRY
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.analysis.ranges import column_ranges
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import exact_in_float
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, at, constant, current, make, transform, users
from stillgraph.rewrites.ir.primitives.dynamic import SHIFTED_BOXES, nms_operands, survivors
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import in_narrow_range
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.nms.lanes import Lanes, collect, plan_lanes
from stillgraph.rewrites.nms.suppression import Suppressor, pairs_compared, tile_size
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import CHEAP_SLOTS, PlannedLimit, Planner, Slots

_ALWAYS_CONVERGED = 128  # up to this many boxes get as many rounds, which always suffice
_ROUNDS = 24
_STEPS_A_PAIR = 16
_FARTHEST_CORNER = 64  # so that a side is at most 128, and two areas are at most 32,768
_BEYOND_FLOAT16 = "a box is beyond float16's range, or so far below 0 that batched_nms lets it meet another class"
_LANE_ROUNDS = 40  # a tile of one group holds longer chains than a mixed one


@dataclass(frozen=True)
class _Plan:
    threshold: float | None
    slots: Slots
    rounds: Slots
    wanted: int | None  # how many survivors the program looks at
    lanes: Lanes | None


@graph_pass(requires=Stage.CAPTURED, ensures=Stage.WITHOUT_NMS)
def expand_nms(program: Program, context: Context) -> Program:
    used_by, guards = users(program.roots), find_guards(program.roots)
    calls: dict[tuple[object, ...], list[Node]] = {}
    for node in used_by:
        if node.op in (prims.NMS, prims.NMS_COUNT):
            calls.setdefault((node.inputs, node.attrs["threshold"]), []).append(node)

    plans = _plans({nodes[0]: _survivors_used(nodes, used_by, program) for nodes in calls.values()}, context.planner)
    new: dict[Node, Node] = {}
    demands: list[tuple[str, Node]] = []
    for nodes in calls.values():
        first = nodes[0]
        guard = frozenset.intersection(*(guards[node] for node in nodes))
        new = transform([*first.inputs, *(condition for condition, _ in guard)], given=new)
        with at(first.line):
            keep, needs = _static_nms([new[x] for x in first.inputs], plans[first], context)
            new |= {node: sizes.node(keep.shape[0]) for node in nodes if node.op is prims.NMS_COUNT}
            for node in nodes:
                if node.op is prims.NMS:
                    length = sizes.node(node.shape[0])
                    new = transform([length], given=new)
                    new[node] = ops.narrow(keep, 0, 0, new[length])
            literals = [(new[condition], side) for condition, side in guard]
            demands += [(site, guarded(needed, literals)) for site, needed in needs.items()]
    result = program.mapped(transform(program.roots, given=new))
    return dataclasses.replace(result, demands=[*result.demands, *demands])


def _survivors_used(nodes: list[Node], used_by: dict[Node, list[Node]], program: Program) -> int | None:
    """K, where the program looks at the first K survivors only."""
    wanted = 0
    for node in nodes:
        if node.op is prims.NMS:
            continue
        for user in used_by[node]:
            if user.op is not prims.MINIMUM or not user.inputs[1].is_constant or user.shape:
                return None
            wanted = max(wanted, int(user.inputs[1].value))
        if node in program.roots:
            return None
    return wanted or None


def _plans(calls: dict[Node, int | None], planner: Planner) -> dict[Node, _Plan]:
    """`calls` tells how many survivors of each are used. The calls of one line share their limits."""
    chosen = {call: _choose_slots(call, wanted, planner) for call, wanted in calls.items()}
    slots = {call: planner.settled(*choice) for call, choice in chosen.items()}
    lanes = {
        call: plan_lanes(call.inputs[2], slots[call].capacity, wanted) if _groups_stay_apart(call) else None
        for call, wanted in calls.items()
    }
    rounds = {call: _choose_rounds(call, slots[call], lanes[call], planner) for call in calls}
    return {
        call: _Plan(call.attrs["threshold"], slots[call], planner.settled(*rounds[call]), wanted, lanes[call])
        for call, wanted in calls.items()
    }


def _groups_stay_apart(call: Node) -> bool:
    """Eager's shift keeps whole-numbered groups apart if no coordinate is negative."""
    (boxes, _, *groups), _ = nms_operands(call.inputs, call.attrs["threshold"])
    if not groups or sizes.low(boxes.shape[0]) > SHIFTED_BOXES:
        return bool(groups)
    known = column_ranges(boxes)
    return known is not None and bool((known[0] >= 0).all())


def _choose_slots(call: Node, wanted: int | None, planner: Planner) -> tuple[str, int, int]:
    def seen(sample: Evaluator) -> int:
        given = [value for value in sample(*call.inputs) if value is not None]
        if len(given) < len(call.inputs):
            return 0
        keep = survivors(*given, threshold=call.attrs["threshold"])
        if wanted is None or len(keep) < wanted:
            return len(given[1])
        return int((given[1].argsort(descending=True, stable=True) == keep[wanted - 1]).nonzero()) + 1

    site, bound = planner.site_for(LimitKind.NMS, call.line), max(sizes.high(call.inputs[1].shape[0]), 1)
    slots = planner.choose(site, LimitKind.NMS, call.line, bound, bound <= CHEAP_SLOTS, seen)
    planner.record(f"{site}_rounds", LimitKind.ROUNDS, call.line, 0, "proven")  # keeps its place in `needed`
    return site, slots, bound


def _choose_rounds(call: Node, slots: Slots, lanes: Lanes | None, planner: Planner) -> tuple[str, int, int]:
    site, enough = f"{slots.site}_rounds", tile_size(lanes.length if lanes else slots.capacity)
    default = enough if slots.capacity <= _ALWAYS_CONVERGED else _LANE_ROUNDS if lanes else _ROUNDS
    rounds = min(planner.requested.get(site, default), enough)
    origin = "proven" if rounds == enough else "default" if rounds == default else "user"
    return site, planner.record(site, LimitKind.ROUNDS, call.line, rounds, origin), enough


def _static_nms(inputs: list[Node], plan: _Plan, context: Context) -> tuple[Node, dict[str, Node]]:
    (boxes, scores, *groups), threshold = nms_operands(inputs, plan.threshold)
    slots, wanted = plan.slots.capacity, plan.wanted
    given = sizes.node(scores.shape[0])
    ranking = ops.topk(scores, slots, 0, stable=True)  # past the real entries it holds anything
    corners = ops.permute(ops.gather(boxes, ranking, 0), (1, 0))
    if corners.dtype != torch.float64:
        corners = ops.cast(corners, torch.float32)
    group = ops.gather(groups[0], ranking, 0) if groups else None
    is_real = ops.lt(ops.iota(slots), given)
    checks = {}
    if context.target.computes_in_float16:
        may_meet = ops.both(_may_meet(corners, is_real, threshold), sizes.less_equal(given, SHIFTED_BOXES))
        corners, is_beyond = _within_float16(corners, is_real)
        is_beyond = ops.either(is_beyond, may_meet) if group else is_beyond
        checks[_range_site(context.planner, current().line)] = ops.cast(is_beyond, torch.int64)
    elif group and sizes.low(scores.shape[0]) <= SHIFTED_BOXES:
        is_shifted = sizes.less_equal(given, SHIFTED_BOXES)
        step = ops.where(is_shifted, ops.add(_largest_coordinate(boxes, scores, corners), 1), 0)
        corners = ops.add(corners, ops.mul(ops.cast(group, corners.dtype), step))
        if not plan.lanes:
            group = None if is_shifted.bounds[0] else ops.where(is_shifted, 0, group)
    context.planner.limits[plan.slots.site].work += _STEPS_A_PAIR * MACS_AN_ENTRY * pairs_compared(slots, wanted)
    members, survives, changes = _suppress(corners, group, is_real, threshold, plan, context.target)

    kept = make(prims.COUNT, [survives], (), torch.int64, site=f"{plan.slots.site}_kept")
    places = make(prims.NONZERO, [survives], [kept], torch.int64)
    needed = given
    if wanted is not None and wanted <= slots:  # boxes after the K-th survivor are not needed
        last = ops.pick(ops.narrow(places, 0, 0, wanted), 0, wanted - 1)
        needed = ops.where(sizes.less_equal(wanted, kept), ops.add(last, 1), given)
        changes = ops.mul(changes, ops.cast(ops.lt(members, needed), changes.dtype))
    needs = {plan.slots: needed, plan.rounds: _rounds_needed(changes)}
    return ops.gather(ranking, places, 0), {limit.site: limit.reported(need) for limit, need in needs.items()} | checks


def _within_float16(corners: Node, is_real: Node) -> tuple[Node, Node]:
    """The corners times a power of two that keeps the sum of two areas in range, and whether any is beyond it."""
    corners = ops.where(is_real, corners, 0)
    farthest = ops.reduce(ops.pointwise(prims.ABS, corners), "max", [0, 1])
    scales = 2.0 ** torch.arange(-9, 10, dtype=corners.dtype)
    fitting = ops.where(ops.le(farthest, constant(_FARTHEST_CORNER / scales)), constant(scales), 2.0**-10)
    return ops.mul(corners, ops.reduce(fitting, "max", [0])), ops.any_of(ops.invert(in_narrow_range(corners)))


def _range_site(planner: Planner, line: SourceLine) -> str:
    site = planner.site_for(LimitKind.RANGE, line)
    planner.limits.setdefault(site, PlannedLimit(site, LimitKind.RANGE, line, message=_BEYOND_FLOAT16))
    return site


def _may_meet(corners: Node, is_real: Node, threshold: float | Node) -> Node:
    """Whether eager's shift, for which float16 has no room, may let a box suppress or lose to another class.

    Only its part beyond -1 in both directions can reach the class before it.
    """
    starts, ends = (ops.narrow(corners, 0, first, 2) for first in (0, 2))
    outside = ops.pointwise(prims.RELU, ops.sub(ops.minimum(ends, -1), starts))
    shares = ops.div(outside, ops.maximum(ops.sub(ends, starts), 2.0**-10))
    return ops.any_of(ops.both(is_real, ops.lt(threshold, ops.mul(ops.pick(shares, 0, 0), ops.pick(shares, 0, 1)))))


def _largest_coordinate(boxes: Node, scores: Node, corners: Node) -> Node:
    """Of all boxes that eager shifts, which may be more than have a slot in `corners`. NaN if any is."""
    if corners.dims[1] < (shifted := min(sizes.high(scores.shape[0]), SHIFTED_BOXES)):
        corners = ops.cast(ops.permute(ops.gather(boxes, ops.topk(scores, shifted, 0), 0), (1, 0)), corners.dtype)
    real = ops.where(ops.lt(ops.iota(corners.dims[1]), sizes.node(scores.shape[0])), corners, -torch.inf)
    return ops.where(ops.any_of(ops.invert(ops.eq(real, real))), torch.nan, ops.reduce(real, "max", [0, 1]))


def _suppress(
    corners: Node, group: Node | None, is_real: Node, threshold: float | Node, plan: _Plan, target: Target
) -> tuple[Node, Node, Node]:
    """The places that were looked at, a mask of the survivors, and where each round changed a place."""
    slots, rounds = plan.slots.capacity, plan.rounds.capacity
    if group and plan.lanes:
        members, alive = plan.lanes.deal(group, is_real, target)
        group = group if plan.lanes.are_shared else None
    else:
        members, alive = ops.unsqueeze(ops.iota(slots), 0), ops.unsqueeze(ops.cast(is_real, torch.float32), 0)
    suppressor = Suppressor(corners, group, threshold, rounds, plan.wanted, exact_in_float(target))
    survives, changes = suppressor.run(members, alive)
    if plan.lanes:
        survives = collect(members, survives, slots)
    return members, ops.lt(0.5, ops.squeeze(survives, 0)), changes


def _rounds_needed(changes: Node) -> Node:
    """Those that changed anything, and one more to prove it."""
    changed = ops.reduce(changes, "max", [changes.rank - 1])
    changed = ops.reduce(changed, "max", [0]) if changed.rank > 1 else changed
    return ops.cast(ops.cast(ops.add(ops.reduce(changed, "sum", [0]), 1), torch.int32), torch.int64)
