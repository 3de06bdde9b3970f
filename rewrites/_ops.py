"""Builders of the primitives. Each gives the result's shape, and skips work that changes nothing.

They trust their caller: axes are not negative, indices are in range, and sizes that must agree do.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from stillgraph.rewrites import _bounds
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, Shape, Size, as_size, make, remake, scalar

Operand: TypeAlias = "Node | float"

# Builders look inside these operators, so one such node cannot stand in for another kind's value.
TRANSPARENT = frozenset(
    "constant expand reshape permute slice gather gather_elements iota nonzero topk argmax nms cast not "
    "count nms_count reduce polynomial minimum maximum hole".split()
)
_PREDICATES = {"eq", "lt", "le"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "and": True, "or": False}


def replaced(shape: Shape, axis: int, *new: Size) -> Shape:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and (result[axis] == 1 or isinstance(size, int)):
                result[axis] = size
    return tuple(result)


def _nodes(operands: Sequence[Operand]) -> list[Node]:
    dtype = next((x.dtype for x in operands if isinstance(x, Node)), torch.int64)
    return [x if isinstance(x, Node) else scalar(x, dtype) for x in operands]


def pointwise(op: str, *operands: Operand, **attrs: Any) -> Node:
    """Operands broadcast and have one dtype, which plain numbers take on."""
    inputs = _nodes(operands)
    shape = broadcast_shape([x.shape for x in inputs])
    if op in _NEUTRAL:
        for kept, other in (inputs, inputs[::-1]) if op in ("add", "mul", "and", "or") else (inputs,):
            if other.is_constant and not other.shape and other.value.item() == _NEUTRAL[op]:
                return kept
    return make(op, inputs, shape, torch.bool if op in _PREDICATES else inputs[0].dtype, **attrs)


add, sub, mul, div, mod, minimum, maximum, eq, lt, le, both, either = (
    functools.partial(pointwise, op) for op in "add sub mul div mod minimum maximum eq lt le and or".split()
)


def invert(x: Node) -> Node:
    return x.inputs[0] if x.op == "not" else pointwise("not", x)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    a, b = _nodes([a, b])
    shape = broadcast_shape([condition.shape, a.shape, b.shape])
    if condition.bounds[0] == condition.bounds[1]:
        return expand(a if condition.bounds[0] else b, shape)
    if condition.op == "not":
        return where(condition.inputs[0], b, a)
    return make("where", [condition, a, b], shape, a.dtype)


def select(condition: Node, a: Node, b: Node) -> Node:
    """The result of a branch: `a` or `b`, whose sizes may differ."""
    if a is b:
        return a
    shape = [sizes.choose(condition, m, n, "select") for m, n in zip(a.shape, b.shape, strict=True)]
    return make("select", [condition, a, b], shape, a.dtype)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if x.op == "cast" and _holds_all(x.dtype, x.inputs[0].dtype) and x.is_float == dtype.is_floating_point:
        x = x.inputs[0] if x.inputs[0].is_float == x.is_float else x
    if x.op == "expand" and x.inputs[0].is_constant:
        return expand(cast(x.inputs[0], dtype), x.shape)
    return x if x.dtype == dtype else make("cast", [x], x.shape, dtype)


def _holds_all(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def clamp_index(index: Node, last: int) -> Node:
    if index.bounds[0] < 0:
        index = maximum(index, 0)
    return minimum(index, last) if index.bounds[1] > last else index


def expand(x: Node, shape: Iterable[Size]) -> Node:
    shape = tuple(map(as_size, shape))
    if x.shape == shape:
        return x
    return make("expand", [x.inputs[0] if x.op == "expand" else x], shape, x.dtype)


def full(shape: Iterable[Size], value: float, dtype: torch.dtype) -> Node:
    return expand(scalar(value, dtype), shape)


def _uniform(x: Node) -> Node | None:
    """The one value that all entries of `x` have, if that is plain to see."""
    return x.inputs[0] if x.op == "expand" and not x.inputs[0].shape else None


def reshape(x: Node, shape: Iterable[Size]) -> Node:
    shape = tuple(map(as_size, shape))
    if (value := _uniform(x)) is not None:
        return expand(value, shape)
    if x.op == "reshape":
        x = x.inputs[0]
    return x if x.shape == shape else make("reshape", [x], shape, x.dtype)


def flatten(x: Node) -> Node:
    return reshape(x, [sizes.product(x.shape)])


def unsqueeze(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axis: int) -> Node:
    return reshape(x, replaced(x.shape, axis))


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector turned so that it broadcasts along `axis` of a tensor of `rank` axes."""
    return reshape(vector, (*vector.shape, *[1] * (rank - axis - 1)))


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    if x.op == "permute":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if axes == tuple(range(x.rank)):
        return x
    return make("permute", [x], [x.shape[axis] for axis in axes], x.dtype, axes=axes)


def move_axis(x: Node, source: int, target: int) -> Node:
    axes = [axis for axis in range(x.rank) if axis != source]
    axes.insert(target, source)
    return permute(x, axes)


def iota(length: Size) -> Node:
    return make("iota", [], [length], torch.int64)


def positions(x: Node, axis: int) -> Node:
    """0, 1, 2, ... along `axis`, ready to broadcast with `x`."""
    return along(iota(x.shape[axis]), axis, x.rank)


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` entries of `axis`, from `start` on."""
    start, length = as_size(start), as_size(length)
    shape = replaced(x.shape, axis, length)
    if (value := _uniform(x)) is not None:
        return expand(value, shape)
    if isinstance(start, Node):
        return gather(x, add(mul(iota(length), step), start), axis)
    if start == 0 and step == 1:
        if shape == x.shape:
            return x
        # Bounds flow backward: who takes the first few entries needs no more of them made.
        if x.op in ("nonzero", "nms", "iota", "topk") and axis == x.attrs.get("axis", 0):
            return remake(x, x.inputs, shape)
        if x.op in ("gather", "gather_elements") and axis == x.attrs["axis"]:
            source, index = x.inputs
            if x.op == "gather_elements" or index.rank == 1:
                return remake(x, [source, narrow(index, axis if index.rank > 1 else 0, 0, length)], shape)
    if x.op == "slice" and x.attrs["axis"] == axis:
        start, step = x.attrs["start"] + start * x.attrs["step"], step * x.attrs["step"]
        x = x.inputs[0]
    return make("slice", [x], shape, x.dtype, axis=axis, start=start, step=step)


def pick(x: Node, axis: int, index: Size) -> Node:
    """Entry `index` of `axis`, without that axis."""
    return gather(x, sizes.node(index), axis)


def pad(x: Node, before: Sequence[int], shape: Iterable[Size], fill: Operand) -> Node:
    """`x` at the offsets `before` in a larger tensor of `fill`."""
    shape = tuple(shape)
    return x if shape == x.shape else make("pad", _nodes([x, fill]), shape, x.dtype, before=tuple(before))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    others = broadcast_shape([replaced(piece.shape, axis, 1) for piece in pieces])
    shape = replaced(others, axis, sizes.total(piece.shape[axis] for piece in pieces))
    return make("concat", pieces, shape, pieces[0].dtype, axis=axis)


def stack(pieces: Sequence[Node], axis: int) -> Node:
    return concat([unsqueeze(piece, axis) for piece in pieces], axis)


def gather(x: Node, index: Node, axis: int) -> Node:
    """Whole slices of `x`: the axes of `index` take the place of `axis`."""
    shape = replaced(x.shape, axis, *index.shape)
    if (value := _uniform(x)) is not None:
        return expand(value, shape)
    if x.op == "iota":
        return index
    if index.op == "iota":
        return narrow(x, axis, 0, index.shape[0])
    if x.shape[axis] == 1:
        return expand(reshape(x, replaced(x.shape, axis, *[1] * index.rank)), shape)
    if x.shape[axis] == 0:  # only an empty index passes the check
        return full(shape, 0, x.dtype)
    return make("gather", [x, index], shape, x.dtype, axis=axis)


def gather_elements(x: Node, index: Node, axis: int) -> Node:
    if x.rank == 1 or x.shape[axis] == 0:
        return gather(x, index, 0) if x.rank == 1 else full(index.shape, 0, x.dtype)
    return make("gather_elements", [x, index], index.shape, x.dtype, axis=axis)


def scatter(x: Node, index: Node, updates: Node, axis: int, kind: str = "set") -> Node:
    """Element by element; `kind` is set, sum, prod, max or min. The last of equal indices is set."""
    if 0 in index.shape or 0 in x.shape:
        return x
    return make("scatter", [x, index, updates], x.shape, x.dtype, axis=axis, kind=kind)


def identity_of(kind: str, dtype: torch.dtype) -> float:
    if kind in ("max", "min"):
        low, high = (-torch.inf, torch.inf) if dtype.is_floating_point else _bounds.of_dtype(dtype)
        return low if kind == "max" else high
    return 1 if kind == "prod" else 0


def reduce(x: Node, kind: str, axes: Iterable[int], keep: bool = False) -> Node:
    """`kind` is sum, mean, prod, max or min. What max and min make of NaN is not defined."""
    axes = tuple(sorted(axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    if any(x.shape[axis] == 0 for axis in axes):
        return full(shape, torch.nan if kind == "mean" else identity_of(kind, x.dtype), x.dtype)
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    return make("reduce", [x], shape, x.dtype, kind=kind, axes=axes, keep=keep)


def any_of(mask: Node, axes: Iterable[int] | None = None, keep: bool = False) -> Node:
    return reduce(mask, "max", range(mask.rank) if axes is None else axes, keep)


def argmax(x: Node, axis: int, largest: bool = True) -> Node:
    """The first best entry; keeps the axis. What it makes of NaN is not defined."""
    return make("argmax", [x], replaced(x.shape, axis, 1), torch.int64, axis=axis, largest=largest)


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return make("softmax", [x], x.shape, x.dtype, axis=axis, log=log)


def cumsum(x: Node, axis: int) -> Node:
    return make("cumsum", [x], x.shape, x.dtype, axis=axis)


def topk(x: Node, k: Size, axis: int, largest: bool = True, mask: Node | None = None, plain: bool = False) -> Node:
    """Indices of the best `k` in torch's stable order, NaN being largest; of a vector, those in `mask`.

    A `plain` x is static and finite, so that a runtime can sort it as it is.
    """
    inputs = [x] if mask is None else [x, mask]
    return make("topk", inputs, replaced(x.shape, axis, k), torch.int64, axis=axis, largest=largest, plain=plain)


def matmul(a: Node, b: Node) -> Node:
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    return full(shape, 0, a.dtype) if a.shape[-1] == 0 else make("matmul", [a, b], shape, a.dtype)


def count(mask: Node) -> Size:
    return as_size(make("count", [mask], (), torch.int64))


def nonzero(mask: Node) -> Node:
    """The positions at which a vector is true."""
    return make("nonzero", [mask], [count(mask)], torch.int64)


def rank(mask: Node, places: Node) -> Node:
    """Where the true entries at `places` stand in `nonzero(mask)`."""
    return make("rank", [mask, places], places.shape, torch.int64)


def nms(boxes: Node, scores: Node, groups: Node | None, threshold: float) -> Node:
    inputs = [boxes, scores] if groups is None else [boxes, scores, groups]
    kept = make("nms_count", inputs, (), torch.int64, threshold=threshold)
    return make("nms", inputs, [kept], torch.int64, threshold=threshold)


def window_size(size: Size, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Size:
    """How many windows fit; none where the input is too short."""
    spare = sizes.add(size, 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * ceil_mode)
    fitted = sizes.maximum(sizes.add(sizes.floor_div(spare, stride), 1), 0)
    if ceil_mode:  # the last window may not start in the padding
        return sizes.minimum(fitted, sizes.floor_div(sizes.add(size, padding + stride - 1), stride))
    return fitted


def conv(x: Node, weight: Node, *bias: Node, **attrs: Any) -> Node:
    extents: list[Size] = []
    for axis, (size, kernel) in enumerate(zip(x.shape[2:], weight.dims[2:], strict=True)):
        stride, padding, dilation = (attrs[name][axis] for name in ("stride", "padding", "dilation"))
        if attrs["transposed"]:
            rest = dilation * (kernel - 1) + attrs["output_padding"][axis] + 1 - 2 * padding - stride
            extents.append(sizes.maximum(sizes.add(sizes.mul(size, stride), rest), 0))
        else:
            extents.append(window_size(size, kernel, stride, padding, dilation, False))
    channels = weight.dims[1] * attrs["groups"] if attrs["transposed"] else weight.dims[0]
    return make("conv", [x, weight, *bias], (x.shape[0], channels, *extents), x.dtype, **attrs)


def pool(x: Node, **attrs: Any) -> Node:
    windows = zip(x.shape[2:], *(attrs[n] for n in ("kernel", "stride", "padding", "dilation")), strict=True)
    extents = [window_size(n, k, s, p, d, attrs["ceil_mode"]) for n, k, s, p, d in windows]
    return make("pool", [x], (*x.shape[:2], *extents), x.dtype, **attrs)


def farthest_box(features: Node, scale: float, ratio: int, **_: Any) -> float:
    """The largest coordinate that `roi_align` takes. With `ratio` 0, it reads a sample for each pixel of a box."""
    return (1e30 if ratio else max(16 * max(features.dims[2:]), 2048)) / max(abs(scale), 1e-6)


def roi_align(x: Node, boxes: Node, images: Node, bins: Shape, scale: float, ratio: int, aligned: bool) -> Node:
    shape = (boxes.shape[0], x.shape[1], *bins)
    return make("roi_align", [x, boxes, images], shape, x.dtype, scale=scale, ratio=ratio, aligned=aligned)
