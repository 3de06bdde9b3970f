"""Builders of the primitives that make a size from data."""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, make


def count(mask: Node) -> Size:
    return as_size(make(prims.COUNT, [mask], (), torch.int64))


def nonzero(mask: Node) -> Node:
    """The positions at which a vector is true."""
    return make(prims.NONZERO, [mask], [count(mask)], torch.int64)


def filtered_index(mask: Node, places: Node) -> Node:
    """Where the true entries at `places` stand in `nonzero(mask)`."""
    return make(prims.FILTERED_INDEX, [mask, places], places.shape, torch.int64)


def assignment(costs: Node) -> Node:
    return make(prims.ASSIGNMENT, [costs], costs.shape[:1], torch.int64)


def nms(boxes: Node, scores: Node, groups: Node | None, threshold: float | Node) -> Node:
    """A `threshold` that is a node may not be negative."""
    inputs = [x for x in (boxes, scores, groups, threshold) if isinstance(x, Node)]
    stored = None if isinstance(threshold, Node) else threshold
    kept = make(prims.NMS_COUNT, inputs, (), torch.int64, threshold=stored)
    return make(prims.NMS, inputs, [kept], torch.int64, threshold=stored)
