"""What all classical models share: their rows, and what becomes of their scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading.extremes import require_no_nan
from stillgraph.exporters.lowering.common import Decline
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_ZERO = 1e-7  # `SOFTMAX_ZERO` leaves out a smaller score


def table(values: Any, dtype: torch.dtype = torch.float32) -> Node:
    return constant(torch.tensor(np.asarray(values), dtype=dtype))


def rows_of(x: Node, dtype: torch.dtype = torch.float32) -> Node:
    """A vector is one row."""
    if x.rank not in (1, 2) or not isinstance(x.shape[-1], int):
        raise Decline
    return ops.cast(x if x.rank == 2 else ops.unsqueeze(x, 0), dtype)


def transformed(scores: Node, name: str) -> Node:
    if name == "SOFTMAX":
        return ops.softmax(scores, 1)
    if name == "LOGISTIC":
        return ops.pointwise(prims.SIGMOID, scores)
    if name == "SOFTMAX_ZERO":
        counts, top = ops.lt(_ZERO, ops.pointwise(prims.ABS, scores)), ops.reduce(scores, "max", [1], keep=True)
        powers = ops.pointwise(prims.EXP, ops.sub(ops.where(counts, scores, 0), top))
        total = ops.reduce(ops.where(counts, powers, 0), "sum", [1], keep=True)
        return ops.div(ops.where(counts, powers, ops.mul(scores, powers)), total)
    if name != "NONE":
        raise Unsupported(f"The transform {name} of these scores cannot be written out.", "Convert with raw scores.")
    return scores


def best_label(scores: Node, labels: Sequence[int]) -> Node:
    """Of equal scores, the first wins."""
    require_no_nan(scores)
    return label_at(ops.squeeze(ops.argmax(scores, 1), 1), labels)


def label_at(places: Node, labels: Sequence[int]) -> Node:
    places = ops.cast(places, torch.int64)
    return places if list(labels) == list(range(len(labels))) else ops.gather(table(labels, torch.int64), places, 0)


def both_classes(score: Node, is_probability: bool) -> Node:
    """From the column of the second."""
    return ops.concat([ops.sub(1, score) if is_probability else ops.pointwise(prims.NEG, score), score], 1)
