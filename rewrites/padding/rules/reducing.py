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
    data = p.filled(x, prims.identity_of(kind, x.dtype), axes)
    if kind != "mean" or p.real(x, axes) is None:
        return ops.reduce(data, kind, axes, keep)
    entries = sizes.node(sizes.product(p.size(x.shape[axis]) for axis in axes))
    return ops.div(ops.reduce(data, "sum", axes, keep), ops.cast(entries, x.dtype))


@rule(prims.ARGMAX)
def _argmax(p: Padder, node: Node) -> Node:
    x, axis, largest = node.inputs[0], node.attrs["axis"], node.attrs["largest"]
    return ops.argmax(p.filled(x, prims.identity_of("max" if largest else "min", x.dtype), [axis]), axis, largest)


@rule(prims.SOFTMAX)
def _softmax(p: Padder, node: Node) -> Node:
    x, axis = node.inputs[0], node.attrs["axis"]
    may_add = axis == x.rank - 1 and isinstance(x.shape[axis], Node) and not p.target.computes_in_float16
    masked = _masked_scores(p, x) if may_add else None
    return ops.softmax(masked or p.filled(x, -torch.inf, [axis]), **node.attrs)


def _masked_scores(p: Padder, x: Node) -> Node | None:
    """Attention's scores with -inf for the keys in the padding, by a sum, which is much faster than a `where`.

    Those keys are zeroed first. A query that makes NaN of that is not finite, so its row is NaN in any case.
    """
    has_mask = x.op is prims.ADD and x.inputs[0].shape == x.shape and x.inputs[1].shape[-1:] == x.shape[-1:]
    scores, mask = x.inputs if has_mask else (x, None)
    is_scaled = scores.op in (prims.MUL, prims.DIV) and _is_factor(scores.inputs[1])
    product = scores.inputs[0] if is_scaled else scores
    if product.op is not prims.MATMUL or p.capacity(product.shape[-2]) < p.capacity(product.inputs[0].shape[-1]):
        return None
    zeroed = _product(p, product, zeroes_columns=True)
    zeroed = fit(ops.pointwise(scores.op, zeroed, scores.inputs[1]) if is_scaled else zeroed, p.extents(x))
    is_real = p.real(x, [x.rank - 1])
    assert is_real is not None
    return ops.add(zeroed, ops.where(is_real, p.aligned(mask, x) if mask else ops.full((), 0, x.dtype), -torch.inf))


def _is_factor(x: Node) -> bool:
    return x.is_constant and not x.shape and 0 < abs(x.value.item()) < torch.inf


@rule(prims.CUMSUM)
def _cumsum(p: Padder, node: Node) -> Node:
    return ops.cumsum(p[node.inputs[0]], node.attrs["axis"])


@rule(prims.MATMUL)
def _matmul(p: Padder, node: Node) -> Node:
    return _product(p, node)


def _product(p: Padder, node: Node, zeroes_columns: bool = False) -> Node:
    a, b = node.inputs
    terms, depth = a.shape[-1], min(p.capacity(a.shape[-1]), p.capacity(b.shape[-2]))
    # A softmax has zeros in its padding, but for a row that is all NaN, and for one with no real entry.
    are_weights = a.op is prims.SOFTMAX and a.attrs == {"axis": a.rank - 1, "log": False} and terms is b.shape[-2]
    left = p.aligned(a, node, p[a] if are_weights else p.filled(a, 0, [a.rank - 1]), skip=[a.rank - 1])
    right = p.aligned(b, node, p.filled(b, 0, range(b.rank - 2, b.rank - 1 + zeroes_columns)), skip=[b.rank - 2])
    product = ops.matmul(ops.narrow(left, a.rank - 1, 0, depth), ops.narrow(right, b.rank - 2, 0, depth))
    if are_weights and isinstance(terms, Node) and terms not in node.shape:
        return ops.where(sizes.less(0, p.size(terms)), product, 0)
    return product


@rule(prims.RECURRENT)
def _recurrent(p: Padder, node: Node) -> Node:
    x, lengths, *rest = node.inputs
    data, weights = p.filled(x, 0, [0]), [p[weight] for weight in rest[:3]]
    steps, batch = data.dims[:2]
    within = ops.minimum(ops.maximum(fit(p[lengths], [batch]), 1), steps)
    states = [fit(p[state], (state.extents[0], batch, state.extents[2])) for state in rest[3:]]
    cell = {name: value for name, value in node.attrs.items() if name != "result"}
    return ops.recurrent(data, within, weights, states, **cell)[int(node.attrs["result"])]


def _window_input(p: Padder, node: Node, fill: float, reach: list[int]) -> Node:
    """The input filled past its real end, with room for at least one window."""
    x = node.inputs[0]
    data = p.filled(x, fill, [axis for axis in range(2, x.rank) if _reads_past_the_end(node, axis - 2, reach)])
    room: list[Size] = [
        extent if isinstance(size, int) else max(extent, least)
        for size, extent, least in zip(x.shape[2:], data.dims[2:], reach, strict=True)
    ]
    return ops.pad(data, [0] * x.rank, (*data.shape[:2], *room), fill)


def _reads_past_the_end(node: Node, axis: int, reach: list[int]) -> bool:
    """Whether a real window may. With a stride of 1, a runtime may compute neighbouring windows from shared sums."""
    attrs = node.attrs
    is_plain = not attrs.get("transposed") and not attrs.get("ceil_mode") and not attrs["padding"][axis]
    return not is_plain or (reach[axis] > 1 and attrs["stride"][axis] == 1)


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
