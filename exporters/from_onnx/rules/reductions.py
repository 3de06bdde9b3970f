"""Operators that read across axes. Unlike torch's, they all have an answer for no entries."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph.exporters.from_onnx.reading.extremes import require_no_nan
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.lowering import reductions, shapes
from stillgraph.exporters.lowering.common import Decline, axes_of, axis_of, widened
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

Change = Callable[[Node], Node]


def _same(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return ops.mul(x, x)


_abs, _log, _sqrt = (functools.partial(ops.pointwise, op) for op in (prims.ABS, prims.LOG, prims.SQRT))


def _axes(step: Operation) -> list[int]:
    given = step.ints(1, "axes")
    return [] if not given and step.attr("noop_with_empty_axes") else axes_of(given, step[0].rank)


def _reduced(before: Change, kind: str, after: Change, step: Operation) -> Node:
    x, axes = step[0], _axes(step)
    if not x.is_float and (kind == "mean" or after is not _same):
        raise Decline
    total = ops.reduce(before(ops.cast(x, widened(x.dtype))), kind, axes, bool(step.attr("keepdims")))
    if kind == "mean":  # onnxruntime's mean of nothing
        total = ops.where(sizes.equal(sizes.product(x.shape[axis] for axis in axes), 0), 0, total)
    return ops.cast(after(total), x.dtype)


_PARTS: dict[str, tuple[Change, str, Change]] = {
    **{kind.title(): (_same, kind, _same) for kind in ("sum", "mean", "prod", "max", "min")},
    "SumSquare": (_square, "sum", _same),
    "L1": (_abs, "sum", _same),
    "L2": (_square, "sum", _sqrt),
    "LogSum": (_same, "sum", _log),
}
for _name, _parts in _PARTS.items():
    reads(f"Reduce{_name}")(functools.partial(_reduced, *_parts))


@reads("ReduceLogSumExp")
def logsumexp(step: Operation) -> Node:
    if not step[0].is_float or not (axes := _axes(step)):
        raise Decline
    return reductions.logsumexp(step[0], axes, bool(step.attr("keepdims")))


@reads("GlobalAveragePool GlobalMaxPool")
def global_pool(step: Operation) -> Node:
    reductions.require_entries(step[0], axes := list(range(2, step[0].rank)))
    return ops.reduce(step[0], "max" if "Max" in step.op else "mean", axes, keep=True)


@reads("ArgMax ArgMin")
def place_of_extreme(step: Operation) -> Node:
    x, axis, takes_last = step[0], step.axis(), step.attr("select_last_index")
    reductions.require_entries(x, [axis])
    if takes_last:
        require_no_nan(x)
    place = ops.argmax(shapes.flip(x, [axis]) if takes_last else x, axis, step.op == "ArgMax")
    place = ops.sub(sizes.node(sizes.sub(x.shape[axis], 1)), place) if takes_last else place
    return place if step.attr("keepdims") else ops.squeeze(place, axis)


@reads("Softmax LogSoftmax Hardmax")
def softmax(step: Operation) -> Node:
    x, axis = step[0], step.axis()
    if step.version < 13 and axis < x.rank - 1:  # all later axes count as one
        x = ops.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    if step.op == "Hardmax":
        require_no_nan(x)
        return ops.reshape(ops.cast(ops.eq(ops.argmax(x, axis), ops.positions(x, axis)), x.dtype), step[0].shape)
    return ops.reshape(ops.softmax(x, axis, step.op == "LogSoftmax"), step[0].shape)


@reads("CumSum")
def cumsum(step: Operation) -> Node:
    x, (dim,) = step[0], step.sizes(1) or []
    if not isinstance(dim, int):
        raise Decline
    axis = axis_of(dim, x.rank)
    x = shapes.flip(x, [axis]) if step.attr("reverse") else x
    if step.attr("exclusive"):
        before, longer = [int(at == axis) for at in range(x.rank)], sizes.add(x.shape[axis], 1)
        x = ops.narrow(ops.pad(x, before, ops.replaced(x.shape, axis, longer), 0), axis, 0, x.shape[axis])
    sums = reductions.cumsum(x, axis, x.dtype)
    return shapes.flip(sums, [axis]) if step.attr("reverse") else sums


@reads("LpNormalization")
def normalise(step: Operation) -> Node:
    x = step[0]
    length = reductions.norm_by("plain_sum", x, step.attr("p"), step.axis(), True)
    return ops.div(x, ops.where(ops.eq(length, 0), torch.inf, length))
