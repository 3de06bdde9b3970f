"""Checks that the model's own arithmetic stays within float16's range, on a runtime that computes in it.

After: `exact` is false there if a sum, product, quotient or power reaches 65,504, or a divisor is 0.
Such a runtime may saturate, so no later value would show it. A check after each layer of a network would double its
memory traffic, so those are left out where the samples stay 64 times below the limit. In their place, what enters
the network may grow only by the factor that they have left. A quantised one clips to its grids instead.
"""

from __future__ import annotations

import math

from stillgraph._base.refusals import LimitKind, Reason
from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.analysis.magnitudes import magnitude
from stillgraph.rewrites.analysis.network import after_the_first_layers, is_weighted, up_to_the_last_layers
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order
from stillgraph.rewrites.ir.probes import is_probe
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import any_holds, reaches, rounds_to_float16, with_failures
from stillgraph.rewrites.passes import Context, graph_pass

_MESSAGE = "a value is beyond the range of float16, in which the runtime computes"
_TOO_LARGE = "this layer's input is NaN, or so far beyond the samples that the network may leave float16"
_HEADROOM = 64
_GROWING = (
    *(prims.ADD, prims.SUB, prims.MUL, prims.DIV, prims.POW, prims.RECIPROCAL, prims.EXP, prims.SINH, prims.COSH),
    *(prims.TAN, prims.LOG, prims.MATMUL, prims.CONV, prims.CUMSUM),
)


@graph_pass(requires=Stage.CAPTURED)
def check_float_range(program: Program, context: Context) -> Program:
    guards, network = find_guards(program.roots), up_to_the_last_layers(program.roots)
    own = set(order(program.roots, {x for x in guards if is_probe(x)}))  # what only a probe reads may saturate
    watched = {x: node for node in guards if node in own for x in _watched_for(node)}
    first_layers = _first_layers(program, [node for node in guards if node in own])
    seen = _largest_on_samples([*(x for x in watched if x in network), *first_layers], context)
    calm = {x: seen[x] for x in watched if seen.get(x, math.inf) < LARGEST_FLOAT16 / _HEADROOM}
    watched = {x: user for x, user in watched.items() if x not in calm}
    found: dict[Reason, list[Node]] = {}
    for x, layer in first_layers.items() if calm and not context.is_quantised else ():
        most = min(max(seen[x], 1) / max(*calm.values(), 1), 1) * LARGEST_FLOAT16
        if not magnitude(x).largest < most or magnitude(x).may_be_nan:
            with at(layer.line):
                failed = guarded(reaches(x, most), list(guards[x]))
                found.setdefault(Reason(LimitKind.RANGE, layer.line, _TOO_LARGE), []).append(failed)
    for x, user in watched.items():
        with at(user.line):
            beyond = reaches(x, LARGEST_FLOAT16)
            if x.op is prims.DIV:  # QNN makes 0 of 0 / 0
                beyond = ops.either(beyond, ops.any_of(ops.expand(ops.eq(x.inputs[1], 0), x.shape)))
            reason, failed = Reason(LimitKind.RANGE, user.line, _MESSAGE), guarded(beyond, list(guards[x]))
            found.setdefault(reason, []).append(failed)
    failures = {}
    for reason, each in found.items():
        with at(reason.line):
            failures[reason] = ops.both(any_holds(each), rounds_to_float16(any_holds(each)))
    return with_failures(program, failures)


def _watched_for(node: Node) -> list[Node]:
    if node.op in (prims.LT, prims.LE, prims.EQ):  # beside a saturated constant, only a value in range is told apart
        is_huge = [x.is_constant and x.is_float and bool((x.value.abs() > LARGEST_FLOAT16).any()) for x in node.inputs]
        return [x for x in node.inputs if any(is_huge) and not x.is_constant]
    adds_up = node.op is prims.REDUCE and node.attrs["kind"] in ("sum", "plain_sum", "prod")
    if node.op is prims.SUB and node.inputs[0] is node.inputs[1]:  # the test of a probe
        return []
    is_large_integer = node.op is prims.CAST and not node.inputs[0].is_float
    is_large_integer = is_large_integer and max(map(abs, node.inputs[0].bounds)) >= LARGEST_FLOAT16
    return [node] if node.is_float and (node.op in _GROWING or adds_up or is_large_integer) else []


def _first_layers(program: Program, nodes: list[Node]) -> dict[Node, Node]:
    """Each by its input."""
    inside = after_the_first_layers(program.roots)
    return {x: node for node in nodes if is_weighted(node) for x in node.inputs if not (x.is_constant or x in inside)}


def _largest_on_samples(nodes: list[Node], context: Context) -> dict[Node, float]:
    """NaN counts as infinity. Without samples there is no entry."""
    peaks = {x: _peak(x) for x in nodes} if context.planner.samples else {}
    largest = dict.fromkeys(peaks, 0.0)
    for sample in context.planner.samples:
        for x, peak in zip(peaks, sample()(*peaks.values()), strict=True):
            if peak is not None:
                largest[x] = max(largest[x], float(peak.nan_to_num(math.inf, math.inf)))
    return largest


def _peak(x: Node) -> Node:
    """Also of an empty list."""
    entries = ops.concat([ops.full([1], 0, x.dtype), ops.flatten(ops.pointwise(prims.ABS, x))], 0)
    return ops.reduce(entries, "max", [0])
