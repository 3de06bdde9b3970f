"""Folds a scale and a shift by channel into a convolution.

Before: `conv(x, w) * a + b`, as batch norm leaves it. After: `conv(x, w * a, b)`.
Before: `conv(x / std, w)`. After: `conv(x, w / std)`.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, rebuilt, users
from stillgraph.rewrites.ir.primitives.record import Primitive
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_MODEST_EXPONENT = 10  # of 2; a divisor within it takes no weight out of float32's range


@graph_pass(requires=Stage.STATIC)
def fold_into_convolutions(program: Program, context: Context) -> Program:
    """A convolution that others read too stays as it is."""
    roots = program.roots
    used_by = users(roots)
    new: dict[Node, Node] = {}
    for node in used_by:
        with at(node.line):
            new[node] = made = rebuilt(node, new)
            if made.op in (prims.MUL, prims.ADD) and len(used_by[node.inputs[0]]) == 1 and node.inputs[0] not in roots:
                new[node] = _folded(made.op, *made.inputs) or made
            elif node.op is prims.CONV and len(used_by[node.inputs[0]]) == 1:
                new[node] = _with_divisor(made) or made
    return program.mapped(new)


def _is_by_channel(factor: Node, x: Node) -> bool:
    by_channel = (x.shape[1], *[1] * (x.rank - 2))
    return factor.is_constant and factor.shape in (by_channel, (1, *by_channel))


def _with_divisor(conv: Node) -> Node | None:
    x, weight, *bias = conv.inputs
    quotient = x.inputs[0] if x.op is prims.RESHAPE and x.shape == (1, *x.inputs[0].shape) else x
    if quotient.op is not prims.DIV or conv.attrs["transposed"] or conv.attrs["groups"] != 1 or not weight.is_constant:
        return None
    dividend, divisor = quotient.inputs
    if conv.dtype != torch.float32 or dividend.shape != quotient.shape or not _is_by_channel(divisor, x):
        return None
    if not bool((divisor.value.abs().log2().abs() <= _MODEST_EXPONENT).all()):
        return None
    return ops.conv(ops.reshape(dividend, x.shape), ops.div(weight, divisor), *bias, **conv.attrs)


def _folded(op: Primitive, conv: Node, factor: Node) -> Node | None:
    if conv.op is not prims.CONV or conv.attrs["transposed"] or not _is_by_channel(factor, conv):
        return None
    x, weight, *bias = conv.inputs
    if not all(known.is_constant for known in (weight, *bias)) or not bool(factor.value.isfinite().all()):
        return None
    vector = ops.flatten(factor)
    if op is prims.ADD:
        return ops.conv(x, weight, ops.add(bias[0], vector) if bias else vector, **conv.attrs)
    return ops.conv(
        x,
        ops.mul(weight, ops.along(vector, 0, weight.rank)),
        *(ops.mul(b, vector) for b in bias),
        **conv.attrs,
    )
