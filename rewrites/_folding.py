"""Folds a scale and a shift by channel into the convolution before them.

Before: `conv(x, w) * a + b`, as batch norm leaves it. After: `conv(x, w * a, b)`.
"""

from __future__ import annotations

from collections.abc import Sequence

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites._graph import Node, current, remake, users


def fold_into_convolutions(roots: Sequence[Node]) -> dict[Node, Node]:
    """The new node for each old one. A convolution that others read too stays as it is."""
    used_by = users(roots)
    new: dict[Node, Node] = {}
    for node in used_by:
        current().site = node.site
        new[node] = remake(node, [new[x] for x in node.inputs], node.shape)
        if new[node].op in ("mul", "add") and len(used_by[node.inputs[0]]) == 1 and node.inputs[0] not in roots:
            new[node] = _folded(node.op, *new[node].inputs) or new[node]
    return new


def _folded(op: str, conv: Node, factor: Node) -> Node | None:
    if conv.op != "conv" or conv.attrs["transposed"] or not factor.is_constant:
        return None
    (x, weight, *bias), by_channel = conv.inputs, (conv.shape[1], *[1] * (conv.rank - 2))
    if factor.shape not in (by_channel, (1, *by_channel)) or not all(known.is_constant for known in (weight, *bias)):
        return None
    if not bool(factor.value.isfinite().all()):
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
