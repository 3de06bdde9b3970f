"""Builders of the primitives that read across an axis."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, make
from stillgraph.rewrites.ir.ops.broadcasting import full, replaced
from stillgraph.rewrites.ir.ops.moving import reshape


def reduce(x: Node, kind: str, axes: Iterable[int], keep: bool = False) -> Node:
    """`kind` is sum, mean, prod, max or min. What max and min make of NaN is not defined.

    "plain_sum" is a sum that torch too adds up term by term, so that a better one would differ from eager's.
    `ir/probes.py` has two more kinds.
    """
    axes = tuple(sorted(axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    if any(x.shape[axis] == 0 for axis in axes):
        return full(shape, torch.nan if kind == "mean" else prims.identity_of(kind, x.dtype), x.dtype)
    if all(x.shape[axis] == 1 for axis in axes) and not (axes and kind.startswith("probe")):
        return reshape(x, shape)
    return make(prims.REDUCE, [x], shape, x.dtype, kind=kind, axes=axes, keep=keep)


def any_of(mask: Node, axes: Iterable[int] | None = None, keep: bool = False) -> Node:
    return reduce(mask, "max", range(mask.rank) if axes is None else axes, keep)


def argmax(x: Node, axis: int, largest: bool = True) -> Node:
    """The first best entry; keeps the axis. What it makes of NaN is not defined."""
    return make(prims.ARGMAX, [x], replaced(x.shape, axis, 1), torch.int64, axis=axis, largest=largest)


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return make(prims.SOFTMAX, [x], x.shape, x.dtype, axis=axis, log=log)


def cumsum(x: Node, axis: int) -> Node:
    return make(prims.CUMSUM, [x], x.shape, x.dtype, axis=axis)


def topk(
    x: Node,
    k: Size,
    axis: int,
    largest: bool = True,
    mask: Node | None = None,
    plain: bool = False,
    stable: bool = False,
) -> Node:
    """Indices of the best `k` in torch's stable order, NaN being largest; of a vector, those in `mask`.

    A `plain` x is static and finite, so that a runtime can sort it as it is. With `stable`, eager's result depends
    on that order of ties; without, torch leaves it open.
    """
    inputs = [x] if mask is None else [x, mask]
    attrs = {"axis": axis, "largest": largest, "plain": plain} | ({"stable": True} if stable else {})
    return make(prims.TOPK, inputs, replaced(x.shape, axis, k), torch.int64, **attrs)


def is_stable(ranking: Node) -> bool:
    return "stable" in ranking.attrs
