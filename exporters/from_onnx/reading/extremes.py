"""Flags a NaN where onnxruntime's answer depends on its place in memory, which padding and batching change."""

from __future__ import annotations

from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.exporters.lowering.common import is_nan
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at
from stillgraph.rewrites.ir.probes import probe
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.legalize.checks.reporting import any_holds, with_failures

_MESSAGE = "a value that is ranked is NaN, which onnxruntime orders in its own way"


def require_no_nan(x: Node) -> None:
    if x.is_float:
        require(ops.invert(ops.any_of(is_nan(x))), _MESSAGE, "range")


def with_checks_of_extremes(program: Program, is_batched: bool) -> Program:
    """For the maxima that are left once the idioms are read. A check of the others would keep their inputs alive."""
    found: dict[Reason, list[Node]] = {}
    for node, guard in find_guards(program.roots).items():
        is_extreme = node.op is prims.ARGMAX or node.attrs.get("kind") in ("max", "min")
        if not is_extreme or node.op is prims.SCATTER:
            continue
        if (x := node.inputs[0]).is_float and (is_batched or not x.is_static):
            with at(node.line):
                failed = guarded(_holds_nan(x), list(guard))
                found.setdefault(Reason(LimitKind.RANGE, node.line, _MESSAGE), []).append(failed)
    return with_failures(program, {reason: any_holds(each) for reason, each in found.items()})


def _holds_nan(x: Node) -> Node:
    """Also where infinities of both signs meet."""
    return is_nan(probe(x))
