"""Makes a graph that needs float32 test whether its runtime computes in it.

After: `exact` is false unless `int(8195.0 + bit)` is at least 8195. float16 and bfloat16 make it 8192.
The bit comes from the data, so that no compiler can work the sum out ahead, in its own float32.
"""

from __future__ import annotations

import math

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph.rewrites.analysis.arithmetic import need_of_float32
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, scalar, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks import with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit

_PROBE, _ROUNDED = 8195, 8192


@graph_pass(requires=Stage.STATIC)
def probe_runtime(program: Program, context: Context) -> Program:
    used_by = users(program.results)
    nodes = list(used_by)
    suspects = sorted(nodes, key=lambda node: node.line == NOWHERE)  # a line tells the user more
    needs = ((node, need) for node in suspects if (need := need_of_float32(node, used_by[node], context.target)))
    node, need = next(needs, (None, None))
    if node is None or (source := _smallest_from_data(nodes)) is None:
        return program
    message = f"the runtime computes in float16, and the graph has {need}. Use a runtime that computes in float32"
    if not context.target.computes_in_float16:
        message += ", or export with the target qnn"
    with at(node.line):
        total = ops.cast(ops.add(ops.cast(_bit_of(source), torch.float32), _PROBE), torch.int32)
        failed = ops.lt(ops.sub(total, _ROUNDED), _PROBE - _ROUNDED)  # small numbers, which any runtime compares right
        limit = PlannedLimit(RUNTIME_SITE, "range", node.line, message=message)
        return with_check(program, context.planner, limit, failed)


def _smallest_from_data(nodes: list[Node]) -> Node | None:
    from_data: dict[Node, None] = {}
    for node in nodes:
        if node.op in (prims.INPUT, prims.NOISE) or any(x in from_data for x in node.inputs):
            from_data[node] = None
    varying = [x for x in from_data if math.prod(x.dims) and (x.is_float or x.bounds[0] < x.bounds[1])]
    return min(varying, key=lambda x: (math.prod(x.dims), x.dtype != torch.bool), default=None)


def _bit_of(source: Node) -> Node:
    first = ops.gather(ops.flatten(source), scalar(0, torch.int64), 0) if source.shape else source
    if first.dtype == torch.bool:
        return first
    return ops.lt(0 if source.is_float else min(max(0, source.bounds[0]), source.bounds[1] - 1), first)
