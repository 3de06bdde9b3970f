"""Builders of the pointwise primitives."""

from __future__ import annotations

import functools
from typing import Any

import torch

from stillgraph.rewrites.ir import bounds, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, make
from stillgraph.rewrites.ir.ops.broadcasting import Operand, as_nodes, broadcast_shape, expand
from stillgraph.rewrites.ir.primitives.record import Primitive, Trait
from stillgraph.rewrites.ir.primitives.types import BOOL


def pointwise(op: Primitive, *operands: Operand, **attrs: Any) -> Node:
    """Operands broadcast and have one dtype, which plain numbers take on."""
    inputs = as_nodes(operands)
    shape = broadcast_shape([x.shape for x in inputs])
    if op.neutral is not None:
        for kept, other in (inputs, inputs[::-1]) if Trait.COMMUTATIVE in op.traits else (inputs,):
            if other.is_constant and not other.shape and other.value.item() == op.neutral:
                return kept
    return make(op, inputs, shape, torch.bool if op.types.result is BOOL else inputs[0].dtype, **attrs)


add = functools.partial(pointwise, prims.ADD)
sub = functools.partial(pointwise, prims.SUB)
mul = functools.partial(pointwise, prims.MUL)
div = functools.partial(pointwise, prims.DIV)
mod = functools.partial(pointwise, prims.MOD)
minimum = functools.partial(pointwise, prims.MINIMUM)
maximum = functools.partial(pointwise, prims.MAXIMUM)
eq = functools.partial(pointwise, prims.EQ)
lt = functools.partial(pointwise, prims.LT)
le = functools.partial(pointwise, prims.LE)
both = functools.partial(pointwise, prims.AND)
either = functools.partial(pointwise, prims.OR)


def invert(x: Node) -> Node:
    return x.inputs[0] if x.op is prims.NOT else pointwise(prims.NOT, x)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    a, b = as_nodes([a, b])
    shape = broadcast_shape([condition.shape, a.shape, b.shape])
    if condition.bounds[0] == condition.bounds[1]:
        return expand(a if condition.bounds[0] else b, shape)
    if condition.op is prims.NOT:
        return where(condition.inputs[0], b, a)
    return make(prims.WHERE, [condition, a, b], shape, a.dtype)


def branch(condition: Node, a: Node, b: Node) -> Node:
    """The result of a branch: `a` or `b`, whose sizes may differ."""
    if a is b:
        return a
    if not a.shape and a.dtype == torch.int64 and not condition.is_constant:
        return sizes.node(sizes.choose(condition, a, b, prims.BRANCH))
    shape = [sizes.choose(condition, m, n, prims.BRANCH) for m, n in zip(a.shape, b.shape, strict=True)]
    return make(prims.BRANCH, [condition, a, b], shape, a.dtype)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.op is prims.CAST and _holds_all(x.dtype, x.inputs[0].dtype) and x.is_float == dtype.is_floating_point:
        x = x.inputs[0] if x.inputs[0].is_float == x.is_float else x
    if x.op is prims.EXPAND and x.inputs[0].is_constant:
        return expand(cast(x.inputs[0], dtype), x.shape)
    return x if x.dtype == dtype else make(prims.CAST, [x], x.shape, dtype)


def _holds_all(wide: torch.dtype, other: torch.dtype) -> bool:
    if wide.is_floating_point or other.is_floating_point:
        return wide.is_floating_point and (not other.is_floating_point or torch.promote_types(wide, other) == wide)
    (low, high), (least, most) = bounds.of_dtype(wide), bounds.of_dtype(other)
    return low <= least and most <= high


def clamp_index(index: Node, last: int) -> Node:
    if index.bounds[0] < 0:
        index = maximum(index, 0)
    return minimum(index, last) if index.bounds[1] > last else index
