"""Sums, extremes, norms, softmax and running totals."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph._torch import releases
from stillgraph.exporters.lowering import arithmetic
from stillgraph.exporters.lowering.common import (
    Dims,
    Value,
    as_node,
    axes_of,
    axis_of,
    floating,
    is_nan,
    plain,
    widened,
)
from stillgraph.exporters.lowering.moments import checked_moments
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, probes, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, scalar
from stillgraph.rewrites.ir.sort_keys import sort_key

Dtype = torch.dtype | None

_LONG_PRODUCT = 1024  # factors; up to here, equal ones lose at most 3e-5 of their product


def _accumulated(x: Node, dtype: Dtype) -> tuple[Node, torch.dtype]:
    """`x` in the dtype to add it up in, and the dtype of the result."""
    dtype = dtype or (x.dtype if x.is_float else torch.int64)
    return ops.cast(ops.cast(x, dtype), widened(dtype) if dtype.is_floating_point else torch.int64), dtype


def _total(kind: str, x: Node, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Node:
    x, dtype = _accumulated(x, dtype)
    if kind == "mean" and not x.is_float:
        raise RuntimeError("mean(): the input must be a floating point tensor")
    return ops.cast(ops.reduce(x, kind, axes_of(dim, x.rank), keepdim), dtype)


for _kind in ("sum", "mean", "prod"):
    lowers(_kind)(functools.partial(_total, _kind))


def _truth(kind: str, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    result = ops.reduce(ops.cast(x, torch.bool), kind, [] if dim == [] else axes_of(dim, x.rank), keepdim)
    return ops.cast(result, torch.uint8) if x.dtype == torch.uint8 else result


lowers("any _is_any_true")(functools.partial(_truth, "max"))
lowers("all _is_all_true")(functools.partial(_truth, "min"))


@lowers("count_nonzero")
def count_nonzero(x: Node, dim: Dims = None) -> Node:
    return _total("sum", ops.cast(x, torch.bool), dim)


def require_entries(x: Node, axes: list[int]) -> None:
    for axis in axes:
        require(sizes.less(0, x.shape[axis]), "the maximum or minimum of nothing")


def extreme(kind: str, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = axes_of(dim, x.rank)
    require_entries(x, axes)
    best = ops.reduce(x, kind, axes, keepdim)
    if x.is_float:
        return ops.where(ops.any_of(is_nan(x), axes, keepdim), torch.nan, best)
    if best.bounds == x.bounds:
        return best
    # The axis may be empty. Eager raises then, so the result may as well keep the entries' range.
    return ops.maximum(best, x.bounds[0]) if kind == "max" else ops.minimum(best, x.bounds[1])


def _place_of_extreme(largest: bool, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None or not x.shape:
        return ops.reshape(_place_of_extreme(largest, ops.flatten(x), 0), [1] * x.rank if keepdim else [])
    axis = axis_of(dim, x.rank)
    require_entries(x, [axis])
    if x.is_float:  # NaN wins both ways
        place = ops.argmax(sort_key(x if largest else ops.pointwise(prims.NEG, x), True), axis)
    else:
        place = ops.argmax(x, axis, largest)
    return place if keepdim else ops.squeeze(place, axis)


def extreme_and_place(largest: bool, x: Node, dim: int, keepdim: bool) -> tuple[Node, Node]:
    if not x.shape:
        return x, sizes.node(0)
    axis = axis_of(dim, x.rank)
    place = _place_of_extreme(largest, x, axis, keepdim=True)
    value = ops.gather_elements(x, place, axis)
    return (value, place) if keepdim else (ops.squeeze(value, axis), ops.squeeze(place, axis))


for _kind in ("max", "min"):
    lowers(f"a{_kind} {_kind}.default")(functools.partial(extreme, _kind))
    lowers(f"arg{_kind}")(functools.partial(_place_of_extreme, _kind == "max"))
    lowers(f"{_kind}.dim")(functools.partial(extreme_and_place, _kind == "max"))


@lowers("aminmax")
def aminmax(x: Node, dim: int | None, keepdim: bool) -> tuple[Node, Node]:
    return extreme("min", x, dim, keepdim), extreme("max", x, dim, keepdim)


def _without(x: Node, axes: list[int], keepdim: bool) -> Node:
    return x if keepdim else ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _spread(
    root: bool,
    with_mean: bool,
    x: Node,
    dim: Dims = None,
    correction: Value | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
) -> Node | tuple[Node, ...]:
    axes = axes_of(dim, x.rank)
    found = checked_moments(x, axes)
    variance = found.variance(as_node(int(unbiased) if correction is None else correction, found.mean.dtype))
    both = [ops.pointwise(prims.SQRT, variance) if root else variance, found.mean]
    results = tuple(ops.cast(_without(value, axes, keepdim), x.dtype) for value in both)
    return results if with_mean else results[0]


for _name in ("var", "std", "var_mean", "std_mean"):
    lowers(_name)(functools.partial(_spread, _name.startswith("std"), _name.endswith("mean")))


@lowers("linalg_vector_norm")
def vector_norm(x: Node, ord: Value, dim: Dims, keepdim: bool, dtype: Dtype = None) -> Node:
    order = plain(ord)
    is_in_blocks = order in (1, 2) and releases.adds_norm_in_blocks(order)
    return norm_by("sum" if is_in_blocks else "plain_sum", x, order, dim, keepdim, dtype)


def norm_by(kind: str, x: Node, order: float, dim: Dims, keepdim: bool, dtype: Dtype = None) -> Node:
    """A norm whose terms a `reduce` of that kind adds up."""
    x, dtype = _accumulated(x, dtype)
    magnitude = ops.pointwise(prims.ABS, x)
    require_entries(x, axes_of(dim, x.rank) if order < 0 else [])
    if abs(order) == torch.inf:
        norm = extreme("max" if order > 0 else "min", magnitude, dim, keepdim)
    elif order in (0, 1):
        norm = _total(kind, magnitude if order else ops.cast(ops.cast(x, torch.bool), x.dtype), dim, keepdim)
    elif order == 2:
        norm = ops.pointwise(prims.SQRT, _total(kind, ops.mul(x, x), dim, keepdim))
    else:
        norm = ops.pointwise(
            prims.POW, _total(kind, ops.pointwise(prims.POW, magnitude, order), dim, keepdim), 1 / order
        )
    return ops.cast(norm, dtype)


@lowers("norm")
def norm(x: Node, p: Value | None, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Node:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


@lowers("logsumexp.default")
def logsumexp(x: Node, dim: Dims, keepdim: bool) -> Node:
    (x, dtype), axes = _accumulated(x, floating(x.dtype)), axes_of(dim, x.rank)
    peak = ops.reduce(x, "max", axes, keep=True)
    peak = ops.where(arithmetic.is_finite(peak), peak, 0)
    total = ops.reduce(ops.pointwise(prims.EXP, ops.sub(x, peak)), "sum", axes, keep=True)
    return ops.cast(_without(ops.add(ops.pointwise(prims.LOG, total), peak), axes, keepdim), dtype)


def softmax(log: bool, x: Node, dim: int, dtype: Dtype = None, half_to_float: bool = False) -> Node:
    x = ops.cast(x, torch.float32 if half_to_float else dtype or x.dtype)
    if not x.shape:
        return ops.reshape(softmax(log, ops.flatten(x), 0), ())
    axis = axis_of(dim, x.rank)
    result = ops.softmax(x, axis, log)
    return ops.where(ops.any_of(is_nan(result), [axis], keep=True), torch.nan, result) if log else result


lowers("softmax.int _softmax")(functools.partial(softmax, False))
lowers("log_softmax.int _log_softmax")(functools.partial(softmax, True))


@lowers("cumsum.default")
def cumsum(x: Node, dim: int, dtype: Dtype = None) -> Node:
    x, dtype = _accumulated(x, dtype)
    return ops.cast(ops.cumsum(x, axis_of(dim, x.rank)) if x.shape else x, dtype)


def _scan(state: list[Node], axis: int, combine: Callable[[list[Node], list[Node]], list[Node]]) -> list[Node]:
    """A running `combine(earlier, later)` in log2(n) steps, each reaching twice as far back."""
    x = state[0]
    if not x.shape:
        return state
    places, reach = ops.iota(x.shape[axis]), 1
    while reach < min(sizes.high(x.shape[axis]), 1 << 31):
        earlier = [ops.gather(part, ops.maximum(ops.sub(places, reach), 0), axis) for part in state]
        has_earlier = ops.along(ops.le(reach, places), axis, x.rank)
        state = [ops.where(has_earlier, new, old) for new, old in zip(combine(earlier, state), state, strict=True)]
        reach *= 2
    return state


@lowers("cumprod.default")
def cumprod(x: Node, dim: int, dtype: Dtype = None) -> Node:
    x, dtype = _accumulated(x, dtype)
    axis = axis_of(dim, x.rank)
    if x.dtype != torch.float32 or not x.shape or sizes.high(x.shape[axis]) <= _LONG_PRODUCT:
        return ops.cast(_scan([x], axis, lambda a, b: [ops.mul(a[0], b[0])])[0], dtype)
    products, lost = _scan([x, ops.full(x.shape, 0, x.dtype)], axis, _product_and_loss)
    return ops.cast(ops.mul(products, ops.pointwise(prims.EXP, lost)), dtype)


def _product_and_loss(earlier: list[Node], later: list[Node]) -> list[Node]:
    """torch multiplies in float64. Beside each product goes the share of it that has been rounded away."""
    product = ops.mul(earlier[0], later[0])
    share = ops.div(ops.pointwise(prims.ROUNDING_ERROR, earlier[0], later[0], scalar(0, product.dtype)), product)
    return [product, ops.add(ops.add(earlier[1], later[1]), ops.where(probes.is_sound(share), share, 0))]


def _running_extreme(largest: bool, x: Node, dim: int) -> tuple[Node, ...]:
    def combine(earlier: list[Node], later: list[Node]) -> list[Node]:
        wins = ops.le(earlier[0], later[0]) if largest else ops.le(later[0], earlier[0])
        wins = ops.either(wins, is_nan(later[0])) if x.is_float else wins
        return [ops.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    axis = axis_of(dim, x.rank)
    return tuple(_scan([x, ops.expand(ops.positions(x, axis), x.shape) if x.shape else sizes.node(0)], axis, combine))


lowers("cummax.default")(functools.partial(_running_extreme, True))
lowers("cummin.default")(functools.partial(_running_extreme, False))


@lowers("logcumsumexp.default _logcumsumexp")
def logcumsumexp(x: Node, dim: int) -> Node:
    return _scan([x], axis_of(dim, x.rank), lambda a, b: [logsumexp(ops.stack([a[0], b[0]], 0), 0, False)])[0]
