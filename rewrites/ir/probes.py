"""Cheap tests for NaN and infinities: one sum over the tensor, which any such entry spoils."""

from __future__ import annotations

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

KINDS = ("probe", "probe_squares")  # of a `reduce`


def probe(x: Node, kind: str = "probe") -> Node:
    """A scalar that is finite only if all entries are; for "probe_squares", only if their squares are too."""
    x = ops.cast(x, torch.promote_types(x.dtype, torch.float32))
    fixed = [axis for axis, size in enumerate(x.shape) if isinstance(size, int)]
    rest = ops.reduce(x, kind, fixed) if fixed else x  # so that only a small tensor has its padding filled
    return ops.reduce(rest, "probe" if fixed else kind, range(rest.rank))


def is_probe(node: Node) -> bool:
    return node.op is prims.REDUCE and node.attrs["kind"] in KINDS


def is_sound(total: Node) -> Node:
    """Whether a probe is finite. This takes no constant that float16 lacks."""
    return ops.eq(ops.sub(total, total), 0)


def without_nan(x: Node) -> Node:
    """For a probe that lets NaN pass."""
    return ops.where(ops.eq(x, x), x, 0)


def with_nan(x: Node) -> Node:
    """Undoes `without_nan`."""
    return x.inputs[1] if x.op is prims.WHERE and without_nan(x.inputs[1]) is x else x
