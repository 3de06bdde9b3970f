"""Gives a rule's result what eager's has besides its entries: memory of its own, an order in it, and a class."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stillgraph.exporters.from_numpy.array import CPU, Array
from stillgraph.exporters.from_numpy.dtypes import OBJECT
from stillgraph.exporters.from_torch.values import layouts, numbers
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.lowering import oracle


def is_in_order(value: Any) -> bool:
    """Whether its strides fall from axis to axis. NumPy gives a result the order of its operands."""
    if isinstance(value, np.ndarray):
        shape, strides = value.shape, value.strides
    elif type(value) is Array or isinstance(value, Traced):
        view = (value.tensor if type(value) is Array else value).stands_for
        if view.chain.rank < 2 or view.memory.layout == "unknown":
            return view.chain.rank < 2
        with oracle.building():
            shadow = layouts.shadow(view)
        shape, strides = shadow.shape, shadow.stride()
    else:
        return not isinstance(value, torch.Tensor) or value.is_contiguous()
    steps = [abs(step) for extent, step in zip(shape, strides, strict=True) if extent > 1 and step]
    return steps == sorted(steps, reverse=True)


def in_new_memory(result: Any, is_ordered: bool, gives_scalars: bool = True) -> Any:
    if isinstance(result, (tuple, list)):
        parts = [in_new_memory(part, is_ordered, gives_scalars) for part in result]
        return type(result)(parts) if type(result) in (tuple, list) else type(result)(*parts)
    if type(result) is not Array:
        return result
    with oracle.building():
        node = result.tensor.stands_for.node
        if node.shape or not gives_scalars:
            has_one_order = sum(extent != 1 for extent in node.shape) < 2
            return Array(Traced.holding(node, CPU, None if is_ordered or has_one_order else "unknown"), result.dtype)
    number = result.tensor.item()
    return number if result.dtype == OBJECT else numbers.of_kind(number, result.dtype.type)
