"""Spells out `sigmoid` and `softmax` where their smallest values matter.

Runtimes approximate `sigmoid` to about 2e-7, so it is 0 from -18 on, and cut `softmax` off at 1e-38.
Before: `log(sigmoid(x))`. After: `log(1 / (1 + exp(-x)))`.
"""

from __future__ import annotations

from stillgraph.rewrites.analysis.thresholds import ranks_above_threshold
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_IGNORED, _MATTERS, _MATTERS_THROUGH_PRODUCTS = range(3)
_MAGNIFYING = (prims.RECIPROCAL, prims.SQRT, prims.POW, prims.SIGN, prims.ARGMAX)
_FORGETTING = (
    prims.SIGMOID,
    prims.SOFTMAX,
    prims.EXP,
    prims.COS,
    prims.LAYER,
    prims.FLOOR,
    prims.ROUND,
)  # a tiny input is as good as 0
_SMALLEST_THRESHOLD, _LARGEST_FACTOR = 5e-4, 1e4


@graph_pass(requires=Stage.WITHOUT_NMS)
def keep_tails(program: Program, context: Context) -> Program:
    nodes = order(program.roots)
    needs = dict.fromkeys(nodes, _IGNORED)
    for node in reversed(nodes):
        for x in node.inputs:
            needs[x] = max(needs[x], _need_of_inputs(node, needs[node]) if x.is_float else _IGNORED)
    new: dict[Node, Node] = {}
    for node in nodes:
        with at(node.line):
            new[node] = _spelled_out(rebuilt(node, new)) if needs[node] else rebuilt(node, new)
    return program.mapped(new)


def _need_of_inputs(node: Node, own: int) -> int:
    sizes = [x.value.abs() for x in node.inputs if x.is_constant and x.is_float and x.value.numel()]
    if node.op is prims.LOG:
        return _MATTERS_THROUGH_PRODUCTS
    if node.op in (prims.MATMUL, prims.CONV):
        return own if own == _MATTERS_THROUGH_PRODUCTS else _IGNORED
    if node.op is prims.EQ and node.inputs[0] is node.inputs[1]:  # a test for NaN
        return _IGNORED
    if node.op in (prims.LT, prims.LE, prims.EQ):
        return _IGNORED if sizes and sizes[0].min() >= _SMALLEST_THRESHOLD else _MATTERS
    if node.op is prims.TOPK:
        return _IGNORED if node.attrs["plain"] or ranks_above_threshold(node, _SMALLEST_THRESHOLD) else _MATTERS
    if node.op is prims.MUL:
        is_magnified = bool(sizes and sizes[0].max() >= _LARGEST_FACTOR)
    elif node.op is prims.DIV:
        is_magnified = not node.inputs[1].is_constant or bool(sizes and sizes[-1].min() <= 1 / _LARGEST_FACTOR)
    else:
        is_magnified = node.op in _MAGNIFYING or (node.op is prims.CAST and node.dtype.itemsize == 1)
    return _IGNORED if node.op in _FORGETTING else max(own, _MATTERS if is_magnified else _IGNORED)


def _spelled_out(node: Node) -> Node:
    if node.op is prims.SIGMOID:
        return ops.div(1, ops.add(ops.pointwise(prims.EXP, ops.pointwise(prims.NEG, node.inputs[0])), 1))
    if node.op is prims.SOFTMAX and not node.attrs["log"] and node.dtype.itemsize > 2:
        x, axes = node.inputs[0], [node.attrs["axis"]]
        powers = ops.pointwise(prims.EXP, ops.sub(x, ops.reduce(x, "max", axes, keep=True)))
        return ops.div(powers, ops.reduce(powers, "sum", axes, keep=True))
    return node
