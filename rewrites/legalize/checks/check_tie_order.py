"""Checks that the runtime has put the earlier of two tied entries first, where eager's result depends on that.

After: `exact` is false if such a top-k lists tied entries in another order, or leaves out an earlier one.
"""

from __future__ import annotations

import functools

import torch

from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, make, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import narrow_limit, worst_key
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_MESSAGE = "the runtime has ordered tied scores in its own way. Export with its target, such as cuda or qnn"


@graph_pass(requires=Stage.STATIC)
def check_tie_order(program: Program, context: Context) -> Program:
    failures = {}
    for node in order(program.results):
        if node.op is prims.TOPK and ops.is_stable(node) and node.inputs[0].dims[node.attrs["axis"]] > 1:
            key = node.inputs[0]
            padding = -narrow_limit(key) if context.target.computes_in_float16 else worst_key(key.dtype)
            with at(node.line):
                failures[node] = _is_misordered(node, padding)
    if not failures:
        return program
    limit = PlannedLimit(f"{RUNTIME_SITE}_ties", LimitKind.RANGE, next(iter(failures)).line, message=_MESSAGE)
    return with_check(program, context.planner, limit, functools.reduce(ops.either, failures.values()))


def _is_misordered(places: Node, padding: float) -> Node:
    key, axis = places.inputs[0], places.attrs["axis"]
    is_cut_alone = places.attrs["stable"] == "cut"  # `break_ties` mends the order among the k
    k, values = places.dims[axis], ops.gather_elements(key, places, axis)
    places, positions = (ops.cast(x, torch.int32) for x in (places, ops.positions(key, axis)))  # all providers have it

    def part(x: Node, start: int, length: int) -> Node:
        """`narrow` would rank a second time for a part at the start."""
        shape = ops.replaced(x.shape, axis, length)
        return make(prims.SLICE, [x], shape, x.dtype, axis=axis, start=start, step=1) if length < k else x

    def total(mask: Node) -> Node:
        return ops.reduce(ops.cast(mask, torch.int32), "sum", [axis], keep=True)

    faults = []
    if k > 1 and not is_cut_alone:
        earlier, later = part(values, 0, k - 1), part(values, 1, k - 1)
        is_tied = ops.both(ops.eq(earlier, later), ops.lt(padding, later))
        faults.append(ops.both(is_tied, ops.lt(part(places, 1, k - 1), part(places, 0, k - 1))))
    if k < key.dims[axis]:
        last = part(values, k - 1, 1)
        is_last, latest = ops.eq(values, last), part(places, k - 1, 1)
        if is_cut_alone:
            latest = ops.reduce(ops.mul(places, ops.cast(is_last, torch.int32)), "max", [axis], keep=True)
        due = ops.both(ops.eq(key, last), ops.le(positions, latest))
        faults.append(ops.both(ops.lt(total(is_last), total(due)), ops.lt(padding, last)))
    return functools.reduce(ops.either, map(ops.any_of, faults))
