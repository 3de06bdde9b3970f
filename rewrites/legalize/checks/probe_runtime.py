"""Makes a graph that needs float32 test whether its runtime computes in it.

After: `exact` is false unless `int(8195.0 + bit)` is at least 8195. float16 and bfloat16 make it 8192.
"""

from __future__ import annotations

from stillgraph._base.lines import NOWHERE
from stillgraph._base.manifest import RUNTIME_SITE
from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.analysis.arithmetic import need_of_float32
from stillgraph.rewrites.ir.graph import at, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import bit_from_data, rounds_to_float16, with_check
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import PlannedLimit


@graph_pass(requires=Stage.STATIC)
def probe_runtime(program: Program, context: Context) -> Program:
    used_by = users(program.results)
    nodes = list(used_by)
    suspects = sorted(nodes, key=lambda node: node.line == NOWHERE)  # a line tells the user more
    needs = ((node, need) for node in suspects if (need := need_of_float32(node, used_by[node], context.target)))
    node, need = next(needs, (None, None))
    if node is None or (bit := bit_from_data(nodes)) is None:
        return program
    message = f"the runtime computes in float16, and the graph has {need}. Use a runtime that computes in float32"
    if not context.target.computes_in_float16:
        message += ", or export with the target qnn"
    with at(node.line):
        limit = PlannedLimit(RUNTIME_SITE, LimitKind.RANGE, node.line, message=message)
        return with_check(program, context.planner, limit, rounds_to_float16(bit))
