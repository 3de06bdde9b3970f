"""Finds the nodes that go wrong, by more than rounding, on a runtime that computes float32 as float16."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stillgraph._base.targets import EXACT_IN_FLOAT16, LARGEST_FLOAT16, Target
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.probes import is_probe

_CARRIED_IN_FLOATS = (prims.REDUCE, prims.COUNT, prims.CUMSUM)


def need_of_float32(node: Node, users: Sequence[Node], target: Target) -> str | None:
    """What in `node` needs more, in the form that `target` gives it."""
    if node.op is prims.TOPK:
        key = node.inputs[0]
        places_round = key.is_float and key.dims[node.attrs["axis"]] > EXACT_IN_FLOAT16
        if not node.attrs["plain"] or (places_round and not target.computes_in_float16):
            return "a ranking"
    is_checked = target.computes_in_float16 and node.op in (prims.LT, prims.LE, prims.EQ)  # by `check_float_range`
    if not is_checked and any(_is_huge_constant(x) and not _may_saturate(x, node, users) for x in node.inputs):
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


def _may_saturate(huge: Node, node: Node, users: Sequence[Node]) -> bool:
    """Whether the end of float16's range would do as well: as a far bound, or as a fill that never wins."""
    if node.op in (prims.LT, prims.LE):
        return bool(huge.value.isfinite().all())
    if node.op is not prims.WHERE or huge.shape or not huge.value.isinf() or not users:
        return False
    return all(_takes_largest(user) == bool(huge.value < 0) for user in users if not is_probe(user))


def _takes_largest(node: Node) -> bool | None:
    """None for a node that looks at more than the entries at one end."""
    if node.op in (prims.REDUCE, prims.POOL):
        return {"max": True, "min": False}.get(node.attrs["kind"])
    if node.op is prims.ARGMAX:
        return bool(node.attrs["largest"])
    return True if node.op is prims.SOFTMAX and not node.attrs["log"] else None
