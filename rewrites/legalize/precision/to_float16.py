"""Computes the network in float16.

Before: `decide(conv(relu(conv(x))))`. After: `decide(float(conv(relu(conv(half(x))))))`.
`exact` is false if a value that leaves float16 is not finite.
What comes near the end of float16's range on the samples stays in float32.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from stillgraph._base.lines import NOWHERE
from stillgraph._base.refusals import LimitKind
from stillgraph._base.targets import LARGEST_FLOAT16
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, make, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.legalize.checks.reporting import any_holds, with_check
from stillgraph.rewrites.legalize.precision.border import Border, Layer
from stillgraph.rewrites.legalize.precision.conversion import Conversion, Converted, Keep
from stillgraph.rewrites.legalize.precision.measuring import Samples, Span, measured, noise_shares
from stillgraph.rewrites.planning.limits import PlannedLimit, Planner

_HEADROOM = 16
_SMALLEST_NORMAL = 2.0**-14
_MESSAGE = "a value of the network is NaN or beyond float16's range. Export with such an input among the samples"
# Sums over an axis, powers and quotients need the range or the digits of float32, as in a norm.
_HALVED = (
    *(prims.CONV, prims.MATMUL, prims.POOL, prims.SOFTMAX, prims.CONCAT, prims.PAD, prims.WHERE, prims.BRANCH),
    *(prims.ADD, prims.SUB, prims.MUL, prims.NEG, prims.ABS, prims.MINIMUM, prims.MAXIMUM),
    *(prims.RELU, prims.CLIP, prims.LEAKY_RELU, prims.ELU, prims.HARDSIGMOID, prims.HARDSWISH),
    *(prims.SIGMOID, prims.TANH, prims.ERF),
)
_HALVED_LAYERS = ("layer_norm", "resize")


class ToFloat16(Conversion):
    def __init__(self, border: Border, samples: Samples) -> None:
        self._border = border
        able = [node for node in border.network if node.dtype == torch.float32 and _can_be_halved(node)]
        spans, _ = measured((x for node in able for x in (*_floats(node), node)), (), samples)
        self._halved = {node for node in able if all(_fits(spans[x]) for x in (*_floats(node), node))}
        self.converted_macs = sum(layer.macs for layer in border.layers)
        self.out_of_range = {layer: Keep.ALL for layer in border.layers if not self._halved.issuperset(layer.calls)}

    def convert(self, kept: Mapping[Layer, Keep], planner: Planner) -> Converted:
        border, new = self._border, dict[Node, Node]()
        halved = self._halved - {call for layer in kept for call in layer.calls}
        leaving: dict[Node, Node] = {}

        def whole(x: Node) -> Node:
            return leaving.setdefault(x, ops.cast(new[x], torch.float32)) if x in halved else new[x]

        for node in border.users:
            with at(node.line):
                if node in halved:
                    inputs = [ops.cast(new[x], torch.float16) if x.is_float else new[x] for x in node.inputs]
                    new[node] = make(node.op, inputs, node.shape, torch.float16, **node.attrs)
                else:
                    new[node] = remake(node, list(map(whole, node.inputs)), node.shape)
        program = border.program.mapped({root: whole(root) for root in border.program.roots})
        values = {node: whole(node) for node in border.network_values}
        if leaving:
            limit = PlannedLimit("float16", LimitKind.RANGE, NOWHERE, message=_MESSAGE)
            program = with_check(program, planner, limit, any_holds(list(map(_is_not_finite, leaving.values()))))
        return Converted(program, values)

    def gains(self, samples: Samples) -> dict[tuple[Layer, Keep], float]:
        def rounded(x: Node) -> Node:
            return make(prims.CAST, [ops.cast(x, torch.float16)], x.shape, x.dtype) if x.is_float else x

        pairs = {
            (layer, Keep.ALL): [(x, rounded(remake(x, list(map(rounded, x.inputs)), x.shape))) for x in layer.calls]
            for layer in self._border.layers
        }
        return noise_shares(pairs, samples)


def _floats(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.is_float]


def _can_be_halved(node: Node) -> bool:
    if node.op is prims.LAYER:
        return node.attrs["name"] in _HALVED_LAYERS
    if node.op is prims.MUL and node.inputs[0] is node.inputs[1]:  # a square is a power
        return False
    if node.op is prims.CLIP:
        return all(abs(bound) <= LARGEST_FLOAT16 or abs(bound) == torch.inf for bound in node.attrs.values())
    return node.op in _HALVED or node.has(Trait.MOVING) or (node.op is prims.DIV and node.inputs[1].is_constant)


def _fits(span: Span) -> bool:
    """Also not so small that float16 has lost digits, as with the epsilon of a norm."""
    is_normal = span.magnitude == 0 or span.magnitude >= _SMALLEST_NORMAL
    return span.is_finite and is_normal and span.magnitude * _HEADROOM < LARGEST_FLOAT16


def _is_not_finite(x: Node) -> Node:
    """One pass over `x`: finite float16 values cannot add up to more than float32 holds."""
    total = ops.reduce(x, "sum", range(x.rank))
    return ops.invert(ops.eq(ops.sub(total, total), 0))
