"""Spells out `sigmoid`, `tanh` and `softmax` where the ends of their ranges matter.

Runtimes approximate `sigmoid` and `tanh` to about 2e-7, so both exceed 1, and `sigmoid` is 0 from -18 on.
They cut `softmax` off at 1e-38.
Before: `log(sigmoid(x))`. After: `log(1 / (1 + exp(-x)))`.
"""

from __future__ import annotations

import torch

from stillgraph.rewrites.analysis.thresholds import ranks_above_threshold
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt
from stillgraph.rewrites.ir.probes import is_probe
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_IGNORED, _MATTERS, _MATTERS_THROUGH_PRODUCTS = range(3)
_MAGNIFYING = (
    *(prims.RECIPROCAL, prims.SQRT, prims.POW, prims.SIGN, prims.ARGMAX, prims.FLOOR, prims.CEIL),
    *(prims.ASIN, prims.ACOS, prims.ATANH, prims.ACOSH, prims.TAN),
)
_FORGETTING = (prims.SIGMOID, prims.SOFTMAX, prims.EXP, prims.COS, prims.LAYER, prims.ROUND)  # tiny is as good as 0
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
    if is_probe(node) or (node.op is prims.EQ and node.inputs[0] is node.inputs[1]):  # a test for NaN
        return _IGNORED
    if node.op in (prims.LT, prims.LE, prims.EQ):
        is_inside = bool(sizes) and sizes[0].minimum((sizes[0] - 1).abs()).min() >= _SMALLEST_THRESHOLD
        return _IGNORED if is_inside else _MATTERS
    if node.op is prims.TOPK:
        return _IGNORED if node.attrs["plain"] or ranks_above_threshold(node, _SMALLEST_THRESHOLD) else _MATTERS
    if node.op is prims.MUL:
        is_magnified = bool(sizes and sizes[0].max() >= _LARGEST_FACTOR)
    elif node.op is prims.DIV:
        is_magnified = not node.inputs[1].is_constant or bool(sizes and sizes[-1].min() <= 1 / _LARGEST_FACTOR)
    else:
        is_magnified = node.op in _MAGNIFYING or (node.op is prims.CAST and not node.is_float)
    return _IGNORED if node.op in _FORGETTING else max(own, _MATTERS if is_magnified else _IGNORED)


def _spelled_out(node: Node) -> Node:
    if node.op is prims.SIGMOID:
        return ops.div(1, ops.add(ops.pointwise(prims.EXP, ops.pointwise(prims.NEG, node.inputs[0])), 1))
    if node.op is prims.TANH and node.dtype == torch.float32:
        x, size = node.inputs[0], ops.pointwise(prims.ABS, node.inputs[0])
        far = ops.sub(1, ops.div(2, ops.add(ops.pointwise(prims.EXP, ops.mul(size, 2)), 1)))
        return ops.where(ops.lt(1, size), ops.mul(far, ops.pointwise(prims.SIGN, x)), node)
    if node.op is prims.SOFTMAX and not node.attrs["log"] and node.dtype.itemsize > 2:
        x, axes = node.inputs[0], [node.attrs["axis"]]
        powers = ops.pointwise(prims.EXP, ops.sub(x, ops.reduce(x, "max", axes, keep=True)))
        kind = "sum" if axes == [x.rank - 1] else "plain_sum"  # along other axes, torch adds term by term
        return ops.div(powers, ops.reduce(powers, kind, axes, keep=True))
    return node
