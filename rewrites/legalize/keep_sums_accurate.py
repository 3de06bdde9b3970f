"""Adds up long sums in blocks and running sums in float64, as torch does. Runtimes add term by term.

Before: `x.sum()`, 1% off after a million terms. After: `x.view(-1, 128).sum(1).view(-1, 128).sum(1).sum()`.
Before: `x.cumsum()`. After: `x.double().cumsum().float()`, or without float64 the sums and the sums of their errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from stillgraph._base.targets import Target
from stillgraph.rewrites.ir import ops, probes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_LONG_SUM = 2048  # terms; up to here, equal ones lose at most 2e-5 of their sum
_LONG_RUN = 64  # running sums often become phases, which show their last bits
_BLOCK, _SMALLEST_BLOCK = 128, 16


@graph_pass(requires=Stage.STATIC)
def keep_sums_accurate(program: Program, context: Context) -> Program:
    if context.target.computes_in_float16:  # each further step would round to its few digits
        return program
    nodes, new = order(program.roots), dict[Node, Node]()
    with_variance = {x.inputs[0].inputs[0] for x in nodes if _is_mean(x) and _is_centred(x.inputs[0])}
    for node in nodes:
        # `(x - x.mean()) / x.std()` shows the last bits of the mean, since a flat `x` has no variance.
        longest = _BLOCK if _is_mean(node) and node.inputs[0] in with_variance else _LONG_SUM
        with at(node.line):
            new[node] = _accurate(rebuilt(node, new), longest, context.target)
    return program.mapped(new)


def _is_mean(node: Node) -> bool:
    return node.op is prims.REDUCE and node.attrs["kind"] == "mean"


def _is_centred(node: Node) -> bool:
    return node.op is prims.SUB and _is_mean(node.inputs[1])


def _accurate(node: Node, longest: int, target: Target) -> Node:
    if node.dtype not in (torch.float32, torch.float16):
        return node
    if node.op is prims.REDUCE and node.attrs["kind"] in ("sum", "mean"):
        x, axes = node.inputs[0], node.attrs["axes"]
        terms = math.prod(x.dims[axis] for axis in axes)
        if terms > longest and not _adds_exactly(x, terms):
            total = ops.reshape(_sum(ops.cast(x, torch.float32), axes), node.shape)
            return ops.cast(ops.div(total, terms) if node.attrs["kind"] == "mean" else total, node.dtype)
    elif node.op is prims.CUMSUM:
        x, axis = node.inputs[0], node.attrs["axis"]
        if x.dims[axis] > _LONG_RUN and not _adds_exactly(x, x.dims[axis]):
            sums = ops.cumsum(ops.cast(x, torch.float64), axis) if target.has_float64 else _compensated(x, axis)
            return ops.cast(sums, node.dtype)
    elif node.op is prims.MATMUL and node.dims[-1] == 1 and node.inputs[0].dims[-1] > _LONG_SUM:
        a, b = (ops.cast(x, torch.float32) for x in node.inputs)
        if not a.is_constant and not b.is_constant:  # else it is a layer, which a precision looks for
            products = ops.mul(a, ops.reshape(b, (*b.dims[:-2], 1, b.dims[-2])))
            return ops.cast(ops.reshape(_sum(products, [node.rank - 1]), node.shape), node.dtype)
    return node


def _adds_exactly(x: Node, terms: int) -> bool:
    whole = x.inputs[0] if x.op is prims.CAST else x
    return not whole.is_float and max(map(abs, whole.bounds)) * terms <= EXACT_IN_FLOAT


def _sum(x: Node, axes: Sequence[int]) -> Node:
    """Drops the axes. Neighbours among them count as one."""
    for axis in sorted(axes, reverse=True):
        if axis - 1 in axes:
            x = ops.reshape(x, (*x.dims[: axis - 1], x.dims[axis - 1] * x.dims[axis], *x.dims[axis + 1 :]))
            continue
        shape, rest = ops.replaced(x.shape, axis), math.prod(x.dims[axis + 1 :])
        x = ops.reshape(x, (*x.dims[: axis + 1], rest) if rest > 1 else x.dims[: axis + 1])
        while x.dims[axis] > _BLOCK:
            x = _in_blocks(x, axis)
            if rest > 1:  # runtimes add long rows much faster than short ones, so each block takes every n-th term
                blocks, width = x.dims[axis : axis + 2]
                x = ops.reshape(x, (*x.dims[:axis], width, blocks, rest))
            x = ops.reduce(x, "sum", [axis if rest > 1 else axis + 1])
        x = ops.reshape(ops.reduce(x, "sum", [axis]), shape)
    return x


def _in_blocks(x: Node, axis: int) -> Node:
    """`axis` as two: the blocks, and their entries. A width that divides it spares the copy that adds zeros."""
    length = x.dims[axis]
    width = next((width for width in range(_BLOCK, _SMALLEST_BLOCK - 1, -1) if length % width == 0), _BLOCK)
    blocks = -(-length // width)
    whole = ops.pad(x, [0] * x.rank, ops.replaced(x.shape, axis, blocks * width), 0)
    return ops.reshape(whole, ops.replaced(x.shape, axis, blocks, width))


def _delayed(x: Node, axis: int) -> Node:
    """Each entry one place later, after a zero."""
    earlier = ops.narrow(x, axis, 0, x.dims[axis] - 1)
    return ops.pad(earlier, [int(own == axis) for own in range(x.rank)], x.shape, 0)


def _running_sums(x: Node, axis: int) -> Node:
    if x.dims[axis] <= _BLOCK:
        return ops.cumsum(x, axis)
    inner = ops.cumsum(_in_blocks(x, axis), axis + 1)
    blocks, width = inner.dims[axis : axis + 2]
    before = _delayed(_running_sums(ops.narrow(inner, axis + 1, width - 1, 1), axis), axis)
    whole = ops.reshape(ops.add(inner, before), ops.replaced(x.shape, axis, blocks * width))
    return ops.narrow(whole, axis, 0, x.dims[axis])


def _compensated(x: Node, axis: int) -> Node:
    """The step from one running sum to the next falls short of its term by what was rounded away there."""
    x = ops.cast(x, torch.float32)
    sums = _running_sums(x, axis)
    lost = _running_sums(ops.sub(x, ops.sub(sums, _delayed(sums, axis))), axis)
    return ops.where(probes.is_sound(lost), ops.add(sums, lost), sums)
