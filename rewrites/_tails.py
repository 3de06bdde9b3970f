"""Spells out `sigmoid` and `softmax` where their smallest values matter.

Runtimes approximate `sigmoid` to about 2e-7, so it is 0 from -18 on, and cut `softmax` off at 1e-38.
Before: `log(sigmoid(x))`. After: `log(1 / (1 + exp(-x)))`.
"""

from __future__ import annotations

from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites._graph import Node, Program, current, order, remake
from stillgraph.rewrites._thresholds import ranks_above_threshold

_IGNORED, _MATTERS, _MATTERS_THROUGH_PRODUCTS = range(3)
_MAGNIFYING = ("reciprocal", "sqrt", "pow", "sign", "argmax")
_FORGETTING = ("sigmoid", "softmax", "exp", "cos", "layer", "floor", "round")  # a tiny input is as good as 0
_SMALLEST_THRESHOLD, _LARGEST_FACTOR = 5e-4, 1e4


def keep_tails(program: Program) -> tuple[Program, dict[Node, Node]]:
    nodes = order(program.roots)
    needs = dict.fromkeys(nodes, _IGNORED)
    for node in reversed(nodes):
        for x in node.inputs:
            needs[x] = max(needs[x], _need_of_inputs(node, needs[node]) if x.is_float else _IGNORED)
    new: dict[Node, Node] = {}
    for node in nodes:
        current().site = node.site
        made = remake(node, [new[x] for x in node.inputs], [new.get(size, size) for size in node.shape])  # type: ignore[arg-type]
        new[node] = _spelled_out(made) if needs[node] else made
    return program.mapped(new), new


def _need_of_inputs(node: Node, own: int) -> int:
    sizes = [x.value.abs() for x in node.inputs if x.is_constant and x.is_float and x.value.numel()]
    if node.op == "log":
        return _MATTERS_THROUGH_PRODUCTS
    if node.op in ("matmul", "conv"):
        return own if own == _MATTERS_THROUGH_PRODUCTS else _IGNORED
    if node.op == "eq" and node.inputs[0] is node.inputs[1]:  # a test for NaN
        return _IGNORED
    if node.op in ("lt", "le", "eq"):
        return _IGNORED if sizes and sizes[0].min() >= _SMALLEST_THRESHOLD else _MATTERS
    if node.op == "topk":
        return _IGNORED if node.attrs["plain"] or ranks_above_threshold(node, _SMALLEST_THRESHOLD) else _MATTERS
    if node.op == "mul":
        is_magnified = bool(sizes and sizes[0].max() >= _LARGEST_FACTOR)
    elif node.op == "div":
        is_magnified = not node.inputs[1].is_constant or bool(sizes and sizes[-1].min() <= 1 / _LARGEST_FACTOR)
    else:
        is_magnified = node.op in _MAGNIFYING or (node.op == "cast" and node.dtype.itemsize == 1)
    return _IGNORED if node.op in _FORGETTING else max(own, _MATTERS if is_magnified else _IGNORED)


def _spelled_out(node: Node) -> Node:
    if node.op == "sigmoid":
        return ops.div(1, ops.add(ops.pointwise("exp", ops.pointwise("neg", node.inputs[0])), 1))
    if node.op == "softmax" and not node.attrs["log"] and node.dtype.itemsize > 2:
        x, axes = node.inputs[0], [node.attrs["axis"]]
        powers = ops.pointwise("exp", ops.sub(x, ops.reduce(x, "max", axes, keep=True)))
        return ops.div(powers, ops.reduce(powers, "sum", axes, keep=True))
    return node
