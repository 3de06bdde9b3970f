"""Finds the nodes that go wrong, by more than rounding, on a runtime that computes float32 as float16."""

from __future__ import annotations

import torch

from stillgraph._base.targets import EXACT_IN_FLOAT16, LARGEST_FLOAT16, Target
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_CARRIED_IN_FLOATS = (prims.REDUCE, prims.COUNT, prims.CUMSUM)


def need_of_float32(node: Node, target: Target) -> str | None:
    """Why `node` needs float32, in the form that `target` gives it."""
    if node.op is prims.TOPK and not (node.attrs["plain"] and target.computes_in_float16):
        return "a ranking"
    if any(map(_is_huge_constant, node.inputs)):
        return "a constant beyond float16's range"
    is_carried = node.op is prims.ARGMAX or (node.op in _CARRIED_IN_FLOATS and not target.computes_in_float16)
    if is_carried and not node.inputs[0].is_float:
        values = node.inputs[0] if node.op is prims.ARGMAX else node
        return f"an integer beyond {EXACT_IN_FLOAT16}" if max(map(abs, values.bounds)) > EXACT_IN_FLOAT16 else None
    return None


def _is_huge_constant(node: Node) -> bool:
    if not node.is_constant or node.dtype not in (torch.float32, torch.float64):
        return False
    return bool((node.value.abs() > LARGEST_FLOAT16).any())
