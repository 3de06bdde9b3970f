"""Operators that reduce or contract an axis, or slide a window along it.

Before: `sum(x)` over n rows. After: `sum(where(slot < n, x, 0))`, with each operator's own identity.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size
from stillgraph.rewrites.padding.padder import Padder, fit, rule


@rule(prims.REDUCE)
def _reduce(p: Padder, node: Node) -> Node:
    x, kind, axes, keep = node.inputs[0], node.attrs["kind"], node.attrs["axes"], node.attrs["keep"]
    data = p.filled(x, ops.identity_of(kind, x.dtype), axes)
    if kind != "mean" or p.real(x, axes) is None:
        return ops.reduce(data, kind, axes, keep)
    entries = sizes.node(sizes.product(p.size(x.shape[axis]) for axis in axes))
    return ops.div(ops.reduce(data, "sum", axes, keep), ops.cast(entries, x.dtype))


@rule(prims.ARGMAX)
def _argmax(p: Padder, node: Node) -> Node:
    x, axis, largest = node.inputs[0], node.attrs["axis"], node.attrs["largest"]
    return ops.argmax(p.filled(x, ops.identity_of("max" if largest else "min", x.dtype), [axis]), axis, largest)


@rule(prims.SOFTMAX)
def _softmax(p: Padder, node: Node) -> Node:
    return ops.softmax(p.filled(node.inputs[0], -torch.inf, [node.attrs["axis"]]), **node.attrs)


@rule(prims.CUMSUM)
def _cumsum(p: Padder, node: Node) -> Node:
    return ops.cumsum(p[node.inputs[0]], node.attrs["axis"])


@rule(prims.MATMUL)
def _matmul(p: Padder, node: Node) -> Node:
    a, b = node.inputs
    depth = min(p.capacity(a.shape[-1]), p.capacity(b.shape[-2]))
    sides = []
    for x, axis in ((a, a.rank - 1), (b, b.rank - 2)):
        data = p.aligned(x, node, p.filled(x, 0, [axis]), skip=[axis])
        sides.append(ops.narrow(data, axis, 0, depth))
    return ops.matmul(*sides)


def _window_input(p: Padder, node: Node, fill: float, reach: list[int]) -> Node:
    """The input filled past its real end, with room for at least one window."""
    x = node.inputs[0]
    data = p.filled(x, fill, range(2, x.rank))
    room: list[Size] = [
        extent if isinstance(size, int) else max(extent, least)
        for size, extent, least in zip(x.shape[2:], data.dims[2:], reach, strict=True)
    ]
    return ops.pad(data, [0] * x.rank, (*data.shape[:2], *room), fill)


def _reach(kernel: tuple[int, ...], dilation: tuple[int, ...]) -> list[int]:
    return [spacing * (size - 1) + 1 for size, spacing in zip(kernel, dilation, strict=True)]


@rule(prims.CONV)
def _conv(p: Padder, node: Node) -> Node:
    weight, *bias = (p[x] for x in node.inputs[1:])
    data = _window_input(p, node, 0, _reach(weight.dims[2:], node.attrs["dilation"]))
    channels = weight.dims[0] if node.attrs["transposed"] else weight.dims[1] * node.attrs["groups"]
    return ops.conv(fit(data, (data.dims[0], channels, *data.dims[2:])), weight, *bias, **node.attrs)


@rule(prims.POOL)
def _pool(p: Padder, node: Node) -> Node:
    fill = -torch.inf if node.attrs["kind"] == "max" else 0
    return ops.pool(_window_input(p, node, fill, _reach(node.attrs["kernel"], node.attrs["dilation"])), **node.attrs)
