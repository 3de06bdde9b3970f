"""Makes max pooling keep NaN and -inf, and tests a network's values for them in one pass.

Runtimes drop a NaN from a window, and start from the lowest finite number.
Before: `max_pool(x)`. After: a second pooling marks those windows.
In a network that would cost too much, and such values are not ordinary: there `exact` is false if one is pooled.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph._base.refusals import LimitKind, Reason
from stillgraph.rewrites.analysis.guards import find_guards, guarded
from stillgraph.rewrites.analysis.network import after_the_first_layers, is_weighted, up_to_the_last_layers
from stillgraph.rewrites.ir import ops, probes, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.legalize.checks.reporting import any_holds, with_failures
from stillgraph.rewrites.passes import Context, graph_pass

_MESSAGE = "a value that is max-pooled is NaN or infinite"
_HUGE = 1e30  # many of these add up to an infinity


@graph_pass(requires=Stage.WITHOUT_NMS)
def keep_extremes(program: Program, context: Context) -> Program:
    guards, behind = find_guards(program.roots), after_the_first_layers(program.roots)
    pools = {node: None for node in guards if _is_max_pool(node) and not _holds_integers(node.inputs[0])}
    masked, is_narrow = _masked(order(program.roots)), context.target.computes_in_float16
    found: dict[Reason, list[Node]] = {}
    for pool in [x for x in pools if is_narrow or (x in behind and x not in masked)]:
        with at(pool.line):
            total = probes.probe(_pooled_values(pool))
            failed = ops.invert(ops.eq(total, total) if pool in masked else probes.is_sound(total))
            found.setdefault(Reason(LimitKind.RANGE, pool.line, _MESSAGE), []).append(
                guarded(failed, list(guards[pool]))
            )
        del pools[pool]
    program = with_failures(program, {reason: any_holds(each) for reason, each in found.items()})

    network, new = behind | up_to_the_last_layers(program.roots), dict[Node, Node]()
    for node in order(program.roots):
        with at(node.line):
            new[node] = _marked(rebuilt(node, new)) if node in pools else rebuilt(node, new)
            if probes.is_probe(node) and (values := probes.with_nan(node.inputs[0])) in network:
                new[node] = remake(node, [new[values]], new[node].shape)
                if not is_narrow and not node.shape and node.attrs["kind"] == "probe":
                    new[node] = _before_division(new[values]) or new[node]
    return program.mapped(new)


def _is_max_pool(node: Node) -> bool:
    return node.op is prims.POOL and node.attrs["kind"] == "max"


def _holds_integers(x: Node) -> bool:
    while x.is_float and (x.has(Trait.MOVING) or x.op in (prims.CAST, prims.NEG) or _is_max_pool(x)):
        x = x.inputs[0]
    return not x.is_float


def _pooled_values(pool: Node) -> Node:
    """Without a border of -inf that fills no window, as a network's "same" padding is."""
    x = pool.inputs[0]
    if x.op is not prims.PAD or not x.inputs[1].is_constant or float(x.inputs[1].value) != -torch.inf:
        return x
    inner, a = x.inputs[0], pool.attrs
    axes = zip(
        x.shape[2:], inner.shape[2:], x.attrs["before"][2:], a["kernel"], a["padding"], a["dilation"], strict=True
    )
    is_thin = all(
        max(before, sizes.high(sizes.sub(sizes.sub(whole, own), before))) + padding < kernel and spacing == 1
        for whole, own, before, kernel, padding, spacing in axes
    )
    return inner if is_thin and x.shape[:2] == inner.shape[:2] and not a["ceil_mode"] else x


def _masked(nodes: Sequence[Node]) -> set[Node]:
    """What may hold -inf by design: it comes from a logarithm or from a huge constant, with no layer since."""
    found: set[Node] = set()
    for node in nodes:
        if not node.is_float or is_weighted(node) or node.op is prims.SOFTMAX:
            continue
        is_huge = node.is_constant and node.value.numel() > 0 and not float(node.value.min()) > -_HUGE
        read = [_pooled_values(node)] if _is_max_pool(node) else node.inputs
        if is_huge or node.op is prims.LOG or not found.isdisjoint(read):
            found.add(node)
    return found


def _before_division(x: Node) -> Node | None:
    """The probe of a normalised image, taken of its dividend. The division can then be folded into a convolution."""
    while x.op is prims.RESHAPE:
        x = x.inputs[0]
    if x.op is not prims.DIV or not (divisor := x.inputs[1]).is_constant or x.dtype != torch.float32:
        return None
    return ops.div(probes.probe(x.inputs[0]), float(divisor.value.abs().min())) if divisor.value.numel() else None


def _marked(pool: Node) -> Node:
    x = pool.inputs[0]
    is_nan, is_lowest = (ops.cast(mask, torch.float32) for mask in (ops.invert(ops.eq(x, x)), ops.eq(x, -torch.inf)))
    marks = ops.pool(ops.sub(is_nan, is_lowest), **pool.attrs)
    return ops.where(ops.lt(0, marks), torch.nan, ops.where(ops.lt(marks, 0), -torch.inf, pool))
