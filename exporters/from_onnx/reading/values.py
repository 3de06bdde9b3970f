"""What a name in an ONNX graph can stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, constant

DTYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}
ONNX_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Listed:
    """A sequence, which has the first `length` of these items."""

    items: tuple[Node, ...]
    length: Size

    @classmethod
    def of(cls, items: Any) -> Listed:
        return cls(held := tuple(items), len(held))


@dataclass(frozen=True, eq=False)
class Stored:
    """A constant of a type that only an operator that stays as it is can take, such as int4."""

    tensor: ir.TensorProtocol


Value: TypeAlias = "Node | Listed | Stored | None"  # None is an empty optional, or an input that is left out


def dtype_of(number: int) -> torch.dtype:
    if (kind := ir.DataType(number)) not in DTYPES:
        raise Unsupported(f"The graph cannot compute in {kind.name.lower()}.")
    return DTYPES[kind]


def stored(tensor: ir.TensorProtocol) -> Node | Stored:
    if tensor.dtype not in DTYPES:
        return Stored(tensor)
    if tensor.dtype == ir.DataType.BFLOAT16:
        return constant(torch.from_numpy(tensor.numpy().astype(np.float32)).bfloat16())
    return constant(torch.from_numpy(np.array(tensor.numpy())))


def chosen(condition: Node, a: Value, b: Value) -> Value:
    """`a` where the condition holds, else `b`."""
    if a is b or condition.is_constant:
        return a if a is b or condition.value else b
    if isinstance(a, Listed) and isinstance(b, Listed):
        shared = [chosen_tensor(condition, x, y) for x, y in zip(a.items, b.items, strict=False)]
        rest = max(a.items, b.items, key=len)[len(shared) :]
        return Listed((*shared, *rest), sizes.choose(condition, a.length, b.length, prims.BRANCH))
    if isinstance(a, Node) and isinstance(b, Node):
        return chosen_tensor(condition, a, b)
    raise Unsupported("The data decides whether this result holds anything.")


def chosen_tensor(condition: Node, a: Node, b: Node) -> Node:
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise Unsupported(f"The data decides whether this result has {a.rank} axes or {b.rank}.")
    return (a if condition.value else b) if condition.is_constant else ops.branch(condition, a, b)
