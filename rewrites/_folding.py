"""Folds a scale and a shift by channel into a convolution.

Before: `conv(x, w) * a + b`, as batch norm leaves it. After: `conv(x, w * a, b)`.
Before: `conv(x / std, w)`. After: `conv(x, w / std)`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites._graph import Node, current, remake, users

_MODEST_EXPONENT = 10  # of 2; a divisor within it takes no weight out of float32's range


def fold_into_convolutions(roots: Sequence[Node]) -> dict[Node, Node]:
    """The new node for each old one. A convolution that others read too stays as it is."""
    used_by = users(roots)
    new: dict[Node, Node] = {}
    for node in used_by:
        current().site = node.site
        new[node] = remake(node, [new[x] for x in node.inputs], node.shape)
        if new[node].op in ("mul", "add") and len(used_by[node.inputs[0]]) == 1 and node.inputs[0] not in roots:
            new[node] = _folded(node.op, *new[node].inputs) or new[node]
        elif node.op == "conv" and len(used_by[node.inputs[0]]) == 1:
            new[node] = _with_divisor(new[node]) or new[node]
    return new


def _is_by_channel(factor: Node, x: Node) -> bool:
    by_channel = (x.shape[1], *[1] * (x.rank - 2))
    return factor.is_constant and factor.shape in (by_channel, (1, *by_channel))


def _with_divisor(conv: Node) -> Node | None:
    x, weight, *bias = conv.inputs
    quotient = x.inputs[0] if x.op == "reshape" and x.shape == (1, *x.inputs[0].shape) else x
    if quotient.op != "div" or conv.attrs["transposed"] or conv.attrs["groups"] != 1 or not weight.is_constant:
        return None
    dividend, divisor = quotient.inputs
    if conv.dtype != torch.float32 or dividend.shape != quotient.shape or not _is_by_channel(divisor, x):
        return None
    if not bool((divisor.value.abs().log2().abs() <= _MODEST_EXPONENT).all()):
        return None
    return ops.conv(ops.reshape(dividend, x.shape), ops.div(weight, divisor), *bias, **conv.attrs)


def _folded(op: str, conv: Node, factor: Node) -> Node | None:
    if conv.op != "conv" or conv.attrs["transposed"] or not _is_by_channel(factor, conv):
        return None
    x, weight, *bias = conv.inputs
    if not all(known.is_constant for known in (weight, *bias)) or not bool(factor.value.isfinite().all()):
        return None
    vector = ops.flatten(factor)
    if op == "add":
        return ops.conv(x, weight, ops.add(bias[0], vector) if bias else vector, **conv.attrs)
    return ops.conv(
        x,
        ops.mul(weight, ops.along(vector, 0, weight.rank)),
        *(ops.mul(b, vector) for b in bias),
        **conv.attrs,
    )
