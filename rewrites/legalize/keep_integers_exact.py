"""Splits sums and products of integers beyond 2^53, which onnxruntime takes through doubles.

Before: `sum(x)`. After: the sums of its low and of its high bits, put together.
Before: `prod(x)`. After: its halves multiplied, until one entry is left.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_DOUBLE_BITS = 53


@graph_pass(requires=Stage.STATIC)
def keep_integers_exact(program: Program, context: Context) -> Program:
    # The pieces need int64. Without it, `check_integer_width` flags such a sum.
    return program.transformed(_exact) if context.target.computes_in_int64 else program


def _exact(node: Node) -> Node:
    if node.op is not prims.REDUCE or node.is_float:
        return node
    x, kind, axes = node.inputs[0], node.attrs["kind"], node.attrs["axes"]
    largest, spare = max(map(abs, x.bounds)), math.prod(x.dims[axis] for axis in axes).bit_length()
    if kind == "sum" and largest.bit_length() + spare > _DOUBLE_BITS:
        return ops.reshape(_sum_in_pieces(x, axes, _DOUBLE_BITS - spare), node.shape)
    if kind == "prod" and largest > 1:
        for axis in axes:
            x = _product_by_halves(x, axis)
        return ops.reshape(x, node.shape)
    return node


def _sum_in_pieces(x: Node, axes: Sequence[int], bits: int) -> Node:
    rest = ops.cast(x, torch.int64)
    total = ops.full((), 0, torch.int64)
    for shift in range(0, 64, bits):
        low = ops.mod(rest, 1 << bits) if shift + bits < 64 else rest
        total = ops.add(total, ops.mul(ops.reduce(low, "sum", axes), 1 << shift if shift < 63 else -(1 << 63)))
        rest = ops.div(ops.sub(rest, low), 1 << bits)
    return ops.cast(total, x.dtype)


def _product_by_halves(x: Node, axis: int) -> Node:
    while (length := x.dims[axis]) > 1:
        half = length // 2
        product = ops.mul(ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
        x = ops.concat([product, ops.narrow(x, axis, 2 * half, length % 2)], axis)
    return x
