"""torch's conventions: axes, type promotion, broadcasting, and the errors that go with them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from stillgraph._base import scoped
from stillgraph._base.refusals import Unsupported
from stillgraph._torch.private import pytree
from stillgraph.exporters.lowering.oracle import Oracle, require
from stillgraph.rewrites.analysis import size_ranges
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Shape, Size, as_size, make, scalar
from stillgraph.rewrites.ir.primitives.record import Trait


class Decline(Exception):
    """This lowering does not serve these arguments; the next way is tried."""


@dataclass(frozen=True)
class Number:
    """A Python number that depends on the data. It promotes as a number, not as a tensor."""

    node: Node


Value: TypeAlias = "Node | Number | float"
Dims: TypeAlias = "int | Sequence[int] | None"
HALF = (torch.float16, torch.bfloat16)


def axis_of(dim: int, rank: int) -> int:
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def axes_of(dim: Dims, rank: int) -> list[int]:
    """None and the empty list mean all axes."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted({axis_of(one, rank) for one in dims}) if dims and rank else list(range(rank))


def fixed(values: Iterable[Size]) -> tuple[int, ...]:
    values = tuple(values)
    if not all(isinstance(value, int) for value in values):
        raise Decline
    return values  # type: ignore[return-value]


def plain(value: Value) -> float:
    if isinstance(value, (Node, Number)):
        raise Decline
    return value


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def result_dtype(*values: Value) -> torch.dtype:
    """Tensors with axes decide, then those without, then numbers; a higher category always wins."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for value in values:
        if isinstance(value, Node):
            tier, dtype = int(not value.shape), value.dtype
        elif isinstance(value, complex):
            raise Unsupported("Complex numbers cannot be part of the graph.")
        else:
            kind = (
                _category(value.node.dtype)
                if isinstance(value, Number)
                else 2
                if isinstance(value, float)
                else int(not isinstance(value, bool))
            )
            tier, dtype = 2, (torch.bool, torch.int64, torch.get_default_dtype())[kind]
        tiers[tier] = torch.promote_types(tiers[tier] or dtype, dtype)
    return max((dtype for dtype in tiers if dtype is not None), key=_category)


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch computes in before it rounds to `dtype`."""
    return torch.float32 if dtype in HALF else dtype


def as_node(value: Value, dtype: torch.dtype) -> Node:
    if isinstance(value, (Node, Number)):
        return ops.cast(value.node if isinstance(value, Number) else value, dtype)
    return scalar(value, dtype)


def as_fill(value: Value, dtype: torch.dtype) -> Node:
    """Eager refuses to fill a tensor of integers with a number that it cannot hold."""
    if isinstance(value, Number) and not dtype.is_floating_point and dtype != torch.bool:
        number, most = value.node, torch.iinfo(dtype).max
        least = torch.iinfo(dtype).min if number.is_float or dtype.is_signed else -most  # unsigned ones wrap once
        if number.is_float or number.bounds[0] < least or number.bounds[1] > most:
            require(ops.both(ops.le(least, number), ops.le(number, most)), "a number does not fit the tensor's dtype")
    return as_node(value, dtype)


def as_extent(size: Size) -> Size:
    """A size that the model asks for. One that is read from a tensor becomes a site with a capacity."""
    size = as_size(size)
    require(sizes.less_equal(0, size), "a size is negative")
    if isinstance(size, int):
        return size
    is_ratio, is_counted = size_ranges.has_ratio(size), _rests_on_counts(size)
    if is_ratio or size_ranges.may_cancel(size):
        least, most = size_ranges.range_of(size, scoped.get(Oracle).facts if is_ratio else {}) or size.bounds
        if least == most:
            return max(most, 0)
        if is_ratio and 0 < most <= sizes.high(size) // 2:
            size, is_counted = sizes.node(sizes.minimum(size, most)), False
    if is_counted:
        return size if sizes.low(size) >= 0 else sizes.maximum(size, 0)
    return as_size(make(prims.SIZE, [size], (), torch.int64))


def _rests_on_counts(size: Node) -> bool:
    todo, seen = [size], {size}
    while todo:
        node = todo.pop()
        if node.op in (prims.POLYNOMIAL, prims.MINIMUM, prims.MAXIMUM, prims.DIV, prims.MOD, prims.WHERE, prims.BRANCH):
            operands = node.inputs[1:] if node.op in (prims.WHERE, prims.BRANCH) else node.inputs
            todo += [x for x in operands if x not in seen]
            seen.update(operands)
        elif node.op not in (prims.COUNT, prims.NMS_COUNT, prims.SIZE, prims.CONSTANT):
            return False
    return True


def require_equal(a: Size, b: Size, failure: str) -> None:
    require(sizes.equal(a, b), failure)


def with_size(x: Node, axis: int, size: Size, failure: str) -> Node:
    """`x`, whose `axis` has to have `size`."""
    require_equal(x.shape[axis], size, failure)
    return ops.narrow(x, axis, 0, size)


def _stretched(x: Node, axis: int, size: Size) -> Node:
    """`x` broadcast along an axis that has `size` entries or one, which only the data tells."""
    own = x.shape[axis]
    is_single = sizes.equal(own, 1)
    same = sizes.equal(own, size)
    if not same.bounds[0] and not is_single.bounds[0]:
        require(ops.either(same, is_single), "sizes do not match")
    return ops.gather(x, ops.mul(ops.iota(size), ops.cast(ops.invert(is_single), torch.int64)), axis)


def _broadcast_to(x: Node, shape: Shape) -> Node:
    for axis, size in enumerate(shape[len(shape) - x.rank :]):
        if x.shape[axis] not in (1, size):
            x = _stretched(x, axis, size)
    return x


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if size != 1 and (known == 1 or (isinstance(size, int) and isinstance(known, Node))):
                result[axis] = size
            elif isinstance(known, Node) and isinstance(size, Node) and known == sizes.minimum(size, 1):
                result[axis] = size  # as in `x[-1:] * x`
            elif isinstance(known, Node) and size not in (1, known, sizes.minimum(known, 1)):
                result[axis] = sizes.choose(sizes.equal(known, 1), size, known)
    return tuple(result)


def broadcast(*nodes: Node) -> list[Node]:
    """The nodes with equal sizes on all axes that are not plainly 1."""
    shape = broadcast_shape([x.shape for x in nodes])
    return [_broadcast_to(x, shape) for x in nodes]


def expand_to(x: Node, shape: Sequence[Size]) -> Node:
    if x.rank > len(shape):
        raise RuntimeError(f"a tensor of {x.rank} axes does not broadcast to {len(shape)} axes")
    return ops.expand(_broadcast_to(x, tuple(shape)), shape)


def _ceiling(index: Node) -> Size | None:
    """A size that all entries of `index` are below, where its origin tells one."""
    while index.has(Trait.MOVING):
        index = index.inputs[0]
    if index.has(Trait.POSITIONAL):
        return index.inputs[0].shape[int(index.attrs.get("axis", 0))]
    return index.shape[0] if index.op is prims.IOTA else None


def checked_index(index: Node, size: Size, wraps: bool = True) -> Node:
    """`index` as int64 from 0 on. Out of range, eager raises."""
    if index.is_float or index.dtype == torch.bool:
        raise IndexError("indices must be integers")
    index = ops.cast(index, torch.int64)
    ceiling, (low, high) = _ceiling(index), index.bounds
    if not index.shape:
        position = sizes.choose(sizes.less(index, 0), sizes.add(index, size), index) if wraps else index
        require(ops.both(sizes.less_equal(0, position), sizes.less(position, size)), "an index is out of range")
        return sizes.node(position)
    fits_above = high < sizes.low(size) or (ceiling is not None and sizes.at_most(ceiling, size))
    outside = [] if fits_above else [ops.le(sizes.node(size), index)]
    if low < 0 and wraps:
        index = ops.where(ops.lt(index, 0), ops.add(index, sizes.node(size)), index)
    if low < (-sizes.low(size) if wraps else 0):
        outside.append(ops.lt(index, 0))
    if outside:
        require(
            ops.invert(ops.any_of(ops.either(*outside) if len(outside) > 1 else outside[0])),
            "an index is out of range",
        )
    return index


def is_nan(x: Node) -> Node:
    return ops.invert(ops.eq(x, x))  # `IsNaN` is unknown to some profilers and accelerators


def also_on_scalars(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator along an axis: torch takes a scalar for a vector of one entry, and gives scalars."""

    @functools.wraps(rule)
    def on_any_rank(x: Node, *args: Any, **kwargs: Any) -> Any:
        if x.shape:
            return rule(x, *args, **kwargs)
        return pytree.tree_map(lambda part: ops.reshape(part, ()), rule(ops.unsqueeze(x, 0), *args, **kwargs))

    return on_any_rank
