"""Gives every data-dependent axis a capacity, and a count at run time.

Before: `x[mask].sum(0)`. After: `where(slot < mask.sum(), x[first places of mask], 0).sum(0)`.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.analysis.cost import MACS_AN_ENTRY, macs_of
from stillgraph.rewrites.analysis.counts import counts_in_shape
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, order
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.padding import rules  # noqa: F401  (they register)
from stillgraph.rewrites.padding.padder import Padder
from stillgraph.rewrites.padding.status import status_of
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import Planner, Slots
from stillgraph.rewrites.planning.slots import plan_sizes


@graph_pass(requires=Stage.WITHOUT_NMS, ensures=Stage.STATIC)
def pad_sizes(program: Program, context: Context) -> Program:
    planner = context.planner
    captured: dict[Node, list[Node]] = {}
    for old, holder in (program.holders or {}).items():
        captured.setdefault(holder, []).append(old)
    plan = plan_sizes(program.roots, planner, captured)
    planner.check_requests()
    padder = Padder(plan, context.target)
    padder.run(program.roots)
    _add_costs(program, plan, padder, planner)
    status = status_of(program, plan, padder, planner)
    outputs = [padder.filled(output, 0) for output in program.outputs]
    return Program(program.inputs, outputs, status=status, holders=program.holders_after(padder.static))


def _add_costs(program: Program, plan: dict[Node, Slots], padder: Padder, planner: Planner) -> None:
    sites = {count: slots.site for count, slots in plan.items()}

    @Memo().remembering
    def sites_in(size: Size) -> frozenset[str]:
        if isinstance(size, int) or size.shape:
            return frozenset()
        site = sites.get(size) or size.attrs.get("given")
        return frozenset([site]) if site else frozenset().union(*map(sites_in, size.inputs))

    for node in order(program.roots):
        macs = macs_of(node, padder.capacity)
        for site in frozenset().union(*map(sites_in, node.shape)) & planner.limits.keys():
            planner.limits[site].work += macs + MACS_AN_ENTRY * math.prod(padder.extents(node))
        for site in {sites[count] for count in counts_in_shape(node)} if macs else ():
            planner.limits[site].macs += macs
