"""Checks that what is ranked is within float16's range, where it needs no key for NaN and the infinities.

Before: `argmax(sort_key(x))`. After: `argmax(x)`, and `exact` is false unless all of `x` is in range.
"""

from __future__ import annotations

from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.sort_keys import in_narrow_range, keyed_values
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import any_holds, with_failures
from stillgraph.rewrites.passes import Context, graph_pass

_MESSAGE = "a value that is ranked is NaN, or too large for a runtime that computes in float16"


@graph_pass(requires=Stage.WITHOUT_NMS)
def check_ranked_values(program: Program, context: Context) -> Program:
    found: dict[Reason, list[Node]] = {}
    for node, guard in find_guards(program.roots).items():
        with at(node.line):
            if (beyond := _beyond_range(node)) is not None:
                reason, failed = Reason(LimitKind.RANGE, node.line, _MESSAGE), guarded(ops.any_of(beyond), list(guard))
                found.setdefault(reason, []).append(failed)
    return with_failures(program, {reason: any_holds(each) for reason, each in found.items()}).transformed(_without_key)


def _beyond_range(node: Node) -> Node | None:
    if node.op is prims.TOPK and not node.attrs["plain"]:
        beyond = ops.invert(in_narrow_range(node.inputs[0]))
        return ops.both(beyond, node.inputs[1]) if len(node.inputs) > 1 else beyond
    if node.op is prims.ARGMAX and (values := keyed_values(node.inputs[0])):
        return ops.invert(in_narrow_range(values))
    return None


def _without_key(node: Node) -> Node:
    if node.op is prims.ARGMAX and (values := keyed_values(node.inputs[0])):
        return remake(node, [values], node.shape)
    return node
