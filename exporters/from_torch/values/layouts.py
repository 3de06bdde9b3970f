"""Where eager's tensors lie in memory, which decides whether a `reshape` is a view or a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from stillgraph.exporters.from_torch.values.views import Layout, View, steps_of
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, Size, order, scalar

CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}
_UNKNOWN = (prims.INPUT, prims.NOISE)
Extents = Callable[[Sequence[Size]], list[int]]


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return None
    layout = tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))
    return None if layout == tuple(range(tensor.dim())) else layout


def large(shape: Sequence[Size]) -> list[int]:
    """Sizes for a large input, at which eager's strides are worked out."""
    return [size if isinstance(size, int) else max(min(sizes.high(size), 1 << 12), 2) for size in shape]


def shadow(view: View, extents_of: Extents = large) -> torch.Tensor:
    """A tensor without data that has eager's strides for this view. The storage's layout must be known."""
    layout, extents = view.memory.layout, extents_of(view.memory.value.shape)
    assert layout != "unknown"
    tensor = torch.empty_permuted(extents, layout or tuple(range(len(extents))), device="meta")
    steps = steps_of(view.chain)
    if steps is None:
        return torch.empty(extents_of(view.chain.shape), device="meta")
    for step in steps:
        attrs, extents = step.attrs, extents_of(step.shape)
        strides = list(tensor.stride())
        if step.op is prims.PERMUTE:
            strides = [strides[axis] for axis in attrs["axes"]]
        elif step.op is prims.SLICE:
            strides[attrs["axis"]] *= attrs["step"]
        elif step.op is prims.GATHER:
            strides[attrs["axis"] : attrs["axis"] + 1] = [strides[attrs["axis"]] * n for n in _steps(step.inputs[1])]
        elif step.op is prims.EXPAND:
            kept = [stride if size != 1 else 0 for stride, size in zip(strides, tensor.shape, strict=True)]
            strides = [0] * (step.rank - tensor.dim()) + kept
        else:
            viewed = viewed_as(tensor, extents)
            strides = list((torch.empty(extents, device="meta") if viewed is None else viewed).stride())
        tensor = torch.empty_strided(extents, strides, device="meta")
    return tensor


def _steps(index: Node) -> list[int]:
    """How far the index of a view, such as that of `unfold`, moves along each of its axes."""
    if not index.shape or not index.is_static or 0 in index.shape or any(x.op in _UNKNOWN for x in order([index])):
        return [1] * index.rank
    (indices,) = Evaluator([], [])(index)
    assert indices is not None
    corners = [
        indices[tuple(int(own == axis and n > 1) for own, n in enumerate(indices.shape))] for axis in range(index.rank)
    ]
    return [
        abs(int(corner - indices[(0,) * index.rank])) if n > 1 else 1
        for corner, n in zip(corners, indices.shape, strict=True)
    ]


def viewed_as(tensor: torch.Tensor, extents: list[int]) -> torch.Tensor | None:
    """`tensor.view(extents)`, or None where `reshape` would copy."""
    longest = max(range(len(extents)), key=extents.__getitem__, default=0)
    for attempt in (extents, [*extents[:longest], -1, *extents[longest + 1 :]]):
        try:
            return torch.empty_strided(extents, tensor.view(attempt).stride(), device="meta")
        except (RuntimeError, ValueError):
            continue
    return None


def can_be_viewed(view: View, shape: Sequence[Size]) -> Node:
    """Whether `view(shape)` works at the sizes that the data gives. True where the strides are not known.

    Each gap in memory between two axes must fall between two of the new axes.
    """
    holds, strides = scalar(True, torch.bool), _strides(view)
    if strides is None:
        return holds
    cuts = [sizes.product(shape[axis:]) for axis in range(len(shape))]
    inner: Size = 1
    following: Size = 1  # the stride with which the axes so far would go on
    for size, stride in zip(view.chain.shape[::-1], strides[::-1], strict=True):
        ways = [(size, 1), (inner, 1), (stride, following), *((inner, cut) for cut in cuts)]
        holds = ops.both(holds, functools.reduce(ops.either, (sizes.equal(*way) for way in ways)))
        inner, following = (
            sizes.mul(inner, size),
            sizes.choose(sizes.equal(size, 1), following, sizes.mul(stride, size)),
        )
    return ops.either(holds, sizes.equal(inner, 0))


def _strides(view: View) -> list[Size] | None:
    """As those of `shadow`, for all sizes."""
    layout, shape, steps = view.memory.layout, view.memory.value.shape, steps_of(view.chain)
    if layout == "unknown" or steps is None:
        return None
    axes = list(layout or range(len(shape)))
    strides = [sizes.product(shape[inner] for inner in axes[axes.index(axis) + 1 :]) for axis in range(len(shape))]
    for step in steps:
        attrs, old = step.attrs, step.inputs[0].shape
        if step.op is prims.PERMUTE:
            strides = [strides[axis] for axis in attrs["axes"]]
        elif step.op is prims.SLICE:
            strides[attrs["axis"]] = sizes.mul(strides[attrs["axis"]], attrs["step"])
        elif step.op is prims.GATHER:
            axis, index = attrs["axis"], step.inputs[1]
            if index.rank > 1 and not index.is_static:
                return None
            strides[axis : axis + 1] = [sizes.mul(strides[axis], n) for n in _steps(index)]
        elif step.op is prims.EXPAND:
            kept = [stride if size != 1 else 0 for stride, size in zip(strides, old, strict=True)]
            strides = [*[0] * (step.rank - len(old)), *kept]
        else:
            strides = [_stride_past(sizes.product(step.shape[axis + 1 :]), old, strides) for axis in range(step.rank)]
    return strides


def _stride_past(entries: Size, shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How far the entry that comes after that many lies from the first."""
    found: Size = 1
    inner: Size = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        steps = sizes.exact_quotient(entries, inner) or sizes.floor_div(entries, sizes.maximum(inner, 1))
        found = sizes.choose(sizes.less_equal(inner, entries), sizes.mul(stride, steps), found)
        inner = sizes.mul(inner, size)
    return found


def reshape_copies(view: View, shape: Sequence[Size]) -> bool | None:
    """None where that is not known."""
    if view.memory.layout == "unknown":
        return None
    tensor, extents = shadow(view), large(shape)
    if viewed_as(tensor, extents) is not None:
        return False
    sizes_fit = viewed_as(torch.empty(tensor.shape, device="meta"), extents) is not None
    return True if sizes_fit else None
