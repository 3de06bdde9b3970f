"""Builders of tensors that repeat, and what all builders share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape, Size, as_size, make, scalar

Operand: TypeAlias = "Node | float"


def replaced(shape: Shape, axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and (result[axis] == 1 or isinstance(size, int)):
                result[axis] = size
    return tuple(result)


def as_nodes(operands: Sequence[Operand]) -> list[Node]:
    dtype = next((x.dtype for x in operands if isinstance(x, Node)), torch.int64)
    return [x if isinstance(x, Node) else scalar(x, dtype) for x in operands]


def expand(x: Node, shape: Iterable[Size]) -> Node:
    shape = tuple(map(as_size, shape))
    if x.shape == shape:
        return x
    return make(prims.EXPAND, [x.inputs[0] if x.op is prims.EXPAND else x], shape, x.dtype)


def full(shape: Iterable[Size], value: float, dtype: torch.dtype) -> Node:
    return expand(scalar(value, dtype), shape)


def uniform_value(x: Node) -> Node | None:
    """The one value that all entries of `x` have, if that is plain to see."""
    return x.inputs[0] if x.op is prims.EXPAND and not x.inputs[0].shape else None
