"""Static NMS.

Before: `nms(boxes, scores)`, a list of data-dependent length.
After: the best N boxes by score, in tiles. Inside a tile, `keep = alive and not (keep @ overlaps)` is
repeated; its fixed point is greedy NMS (Cluster-NMS, Zheng et al.). The tile's survivors then
suppress all later boxes. The cut to N and the number of rounds are limits.
"""

from __future__ import annotations

import numpy as np
import torch

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._bounds import EXACT_IN_FLOAT
from stillgraph.rewrites._capacity import CHEAP_SLOTS, Planner
from stillgraph.rewrites._evaluate import Evaluator
from stillgraph.rewrites._graph import Node, Program, constant, current, make, transform, users
from stillgraph.rewrites._guards import find_guards, guarded
from stillgraph.rewrites._kernels import SHIFTED_BOXES, greedy_nms

TILE = 256
_ALWAYS_CONVERGED = 128  # up to this many boxes get as many rounds, which always suffice
_ROUNDS = 24


def expand_nms(program: Program, planner: Planner) -> tuple[Program, dict[Node, Node]]:
    """Replaces every NMS. Also returns the new node for each old one."""
    used_by, guards = users(program.roots), find_guards(program.roots)
    calls: dict[tuple[object, ...], list[Node]] = {}
    for node in used_by:
        if node.op in ("nms", "nms_count"):
            calls.setdefault((node.inputs, node.attrs["threshold"]), []).append(node)

    new: dict[Node, Node] = {}
    demands: list[tuple[str, Node]] = []
    for nodes in calls.values():
        first = nodes[0]
        guard = frozenset.intersection(*(guards[node] for node in nodes))
        new = transform([*first.inputs, *(condition for condition, _ in guard)], given=new)
        current().site = first.site
        name, wanted = planner.name("nms", first.site), _survivors_used(nodes, used_by, program)
        slots, rounds = _plan(first, name, wanted, planner)
        keep, needs = _static_nms([new[x] for x in first.inputs], first.attrs["threshold"], slots, rounds, wanted, name)
        for node in nodes:
            if node.op == "nms_count":
                new[node] = sizes.node(keep.shape[0])
        for node in nodes:
            if node.op == "nms":
                length = sizes.node(node.shape[0])
                new = transform([length], given=new)
                new[node] = ops.narrow(keep, 0, 0, new[length])
        literals = [(new[condition], side) for condition, side in guard]
        demands += [(limit, guarded(needed, literals)) for limit, needed in needs.items()]
    new = transform(program.roots, given=new)
    result = program.mapped(new)
    result.demands += demands
    return result, new


def _survivors_used(nodes: list[Node], used_by: dict[Node, list[Node]], program: Program) -> int | None:
    """K, where the program looks at the first K survivors only."""
    wanted = 0
    for node in nodes:
        if node.op == "nms":
            continue
        for user in used_by[node]:
            if user.op != "minimum" or not user.inputs[1].is_constant or user.shape:
                return None
            wanted = max(wanted, int(user.inputs[1].value))
        if node in program.roots:
            return None
    return wanted or None


def _plan(call: Node, name: str, wanted: int | None, planner: Planner) -> tuple[int, int]:
    def seen(sample: Evaluator) -> int:
        given = [value for value in sample(*call.inputs) if value is not None]
        if len(given) < len(call.inputs):
            return 0
        keep = greedy_nms(*given, threshold=call.attrs["threshold"])
        if wanted is None or len(keep) < wanted:
            return len(given[1])
        return int((given[1].argsort(descending=True, stable=True) == keep[wanted - 1]).nonzero()) + 1

    bound = max(sizes.high(call.inputs[1].shape[0]), 1)
    slots = planner.choose(name, "nms", call.site, bound, bound <= CHEAP_SLOTS, seen)
    enough = min(slots, TILE)
    default = enough if slots <= _ALWAYS_CONVERGED else _ROUNDS
    rounds = min(planner.requested.get(f"{name}_rounds", default), enough)
    origin = "proven" if rounds == enough else "default" if rounds == default else "user"
    return slots, planner.record(f"{name}_rounds", "rounds", call.site, rounds, origin)


def _static_nms(
    inputs: list[Node], threshold: float, slots: int, rounds: int, wanted: int | None, name: str
) -> tuple[Node, dict[str, Node]]:
    boxes, scores, *groups = inputs
    given = sizes.node(scores.shape[0])
    ranking = ops.topk(scores, slots, 0)  # past the real entries it holds anything
    boxes = ops.gather(boxes, ranking, 0)
    if boxes.dtype != torch.float64:
        boxes = ops.cast(boxes, torch.float32)
    group = ops.gather(groups[0], ranking, 0) if groups else None
    is_real = ops.lt(ops.iota(slots), given)
    alive = ops.cast(is_real, boxes.dtype)
    if group and sizes.low(scores.shape[0]) <= SHIFTED_BOXES:
        boxes = _rounded_as_in_eager(boxes, group, is_real, given)
    survives, rounds_needed = _suppress(boxes, group, alive, threshold, rounds)

    kept = make("count", [survives], (), torch.int64, name=f"{name}_kept")
    places = make("nonzero", [survives], [kept], torch.int64)
    needed = given
    if wanted is not None and wanted <= slots:  # boxes after the K-th survivor are not needed
        last = ops.pick(ops.narrow(places, 0, 0, wanted), 0, wanted - 1)
        needed = ops.where(sizes.less_equal(wanted, kept), ops.add(last, 1), given)
    if sizes.high(scores.shape[0]) <= slots:
        needed = ops.minimum(needed, slots)
    return ops.gather(ranking, places, 0), {name: needed, f"{name}_rounds": rounds_needed}


def _rounded_as_in_eager(boxes: Node, group: Node, is_real: Node, given: Node) -> Node:
    finite = ops.where(ops.lt(ops.pointwise("abs", boxes), torch.inf), boxes, 0)
    step = ops.add(ops.reduce(ops.where(ops.unsqueeze(is_real, 1), finite, -torch.inf), "max", [0, 1]), 1)
    step = ops.where(sizes.less_equal(given, SHIFTED_BOXES), step, 0)
    return ops.add(boxes, ops.mul(ops.unsqueeze(ops.cast(group, boxes.dtype), 1), step))


def _suppress(boxes: Node, group: Node | None, alive: Node, threshold: float, rounds: int) -> tuple[Node, Node]:
    """Which boxes survive, and how many rounds that needed (one more than given, if they ran out)."""
    slots = boxes.dims[0]
    corners = [ops.pick(ops.permute(boxes, (1, 0)), 0, column) for column in range(4)]
    area = ops.mul(ops.sub(corners[2], corners[0]), ops.sub(corners[3], corners[1]))
    columns = [*corners, ops.pointwise("relu", area) if threshold >= 0 else area]
    if group is not None:
        is_small = not group.is_float and max(map(abs, group.bounds)) <= EXACT_IN_FLOAT
        columns.append(ops.cast(group, torch.float32) if is_small else group)  # floats compare faster
    alive = ops.unsqueeze(alive, 0)
    survivors, histories = [], []
    for start in range(0, slots, TILE):
        size = min(TILE, slots - start)
        rest = slots - start - size
        tile = [ops.narrow(ops.unsqueeze(column, 1), 0, start, size) for column in columns]
        overlaps = _overlaps(tile, [ops.narrow(column, 0, start, size + rest) for column in columns], threshold)
        # With the sign in the matrix, a round is a plain Gemm, for which runtimes have their fastest kernel.
        against_later = ops.mul(ops.narrow(overlaps, 1, 0, size), _minus_upper_triangle(size, boxes.dtype))
        history = [ops.narrow(alive, 1, 0, size)]
        for _ in range(rounds):
            history.append(ops.pointwise("relu", ops.add(ops.matmul(history[-1], against_later), history[0])))
        survivors.append(history[-1])
        histories.append(ops.concat(history, 0))
        if rest:
            alive = ops.narrow(ops.pointwise("relu", ops.sub(alive, ops.matmul(history[-1], overlaps))), 1, size, rest)
    states = ops.concat(histories, 1)
    change = ops.pointwise("abs", ops.sub(ops.narrow(states, 0, 1, rounds), ops.narrow(states, 0, 0, rounds)))
    changing_rounds = ops.reduce(ops.reduce(change, "max", [1]), "sum", [0])
    survives = ops.lt(0.5, ops.squeeze(ops.concat(survivors, 1), 0))
    return survives, ops.cast(ops.cast(ops.add(changing_rounds, 1), torch.int32), torch.int64)


def _minus_upper_triangle(size: int, dtype: torch.dtype) -> Node:
    return constant(-torch.ones(size, size, dtype=dtype).triu(1))


def _overlaps(rows: list[Node], columns: list[Node], threshold: float) -> Node:
    """1 where a pair is in one group and overlaps, with the arithmetic of torchvision's CPU kernel."""

    def extent(low: int, high: int) -> Node:
        return ops.sub(ops.minimum(rows[high], columns[high]), ops.maximum(rows[low], columns[low]))

    # With no area below 0, a negative height gives a ratio of at most 0, so it needs no clamp.
    height = extent(1, 3) if threshold >= 0 else ops.pointwise("relu", extent(1, 3))
    shared = ops.mul(ops.pointwise("relu", extent(0, 2)), height)
    ratio = ops.div(shared, ops.sub(ops.add(rows[4], columns[4]), shared))
    hit = ops.lt(threshold if ratio.dtype == torch.float64 else _rounded_down(threshold), ratio)
    if len(rows) > 5:
        hit = ops.both(hit, ops.eq(rows[5], columns[5]))
    return ops.cast(hit, ratio.dtype)


def _rounded_down(threshold: float) -> float:
    """The float32 that a float32 exceeds exactly when it exceeds the double `threshold`."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest)
