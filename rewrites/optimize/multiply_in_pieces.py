"""Multiplies by a cache and by its new entries apart, so that the cache is never copied.

Before: `q @ repeat(cat([cache, new])).mT`. After: `cat([q @ cache.mT, q @ new.mT])`, where the heads that share their
keys are broadcast. A product along the growing axis becomes a sum of two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size
from stillgraph.rewrites.ir.ops.broadcasting import replaced
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_HEADS = 1  # the axis, in [batch, heads, rows, columns]


class _Pieces(NamedTuple):
    """A tensor that is these, end to end, and then has each of its heads `repeats` times."""

    pieces: list[Node]
    axis: int
    repeats: int = 1

    def mapped(self, change: Callable[[Node], Node], axis: int) -> _Pieces:
        return _Pieces(list(map(change, self.pieces)), axis, self.repeats)


@graph_pass(requires=Stage.CAPTURED)
def multiply_in_pieces(program: Program, context: Context) -> Program:
    return program.transformed(lambda node: _product(node) if node.op is prims.MATMUL and node.is_float else node)


def _product(node: Node) -> Node:
    a, b = node.inputs
    found = _in_pieces(b)
    if found is None or found.axis < b.rank - 2 or (found.repeats > 1 and a.shape[:-2] != b.shape[:-2]):
        return node
    pieces = found.pieces
    if found.repeats > 1:
        groups = sizes.product(pieces[0].shape[:-2])
        a = ops.reshape(a, (groups, found.repeats, *a.shape[-2:]))
        pieces = [_with_groups(piece, groups) for piece in pieces]
    if found.axis == b.rank - 1:
        return ops.reshape(ops.concat([ops.matmul(a, piece) for piece in pieces], node.rank - 1), node.shape)
    start: Size = 0
    terms = []
    for piece in pieces:
        terms.append(ops.matmul(ops.narrow(a, a.rank - 1, start, piece.shape[-2]), piece))
        start = sizes.add(start, piece.shape[-2])
    return ops.reshape(functools.reduce(ops.add, terms), node.shape)


def _with_groups(piece: Node, groups: Size) -> Node:
    """A transpose stays last, where runtimes make it a part of the product."""
    if piece.op is prims.PERMUTE and piece.attrs["axes"] == (0, 1, 3, 2):
        return ops.permute(_with_groups(piece.inputs[0], groups), piece.attrs["axes"])
    return ops.reshape(piece, (groups, 1, *piece.shape[-2:]))


def _in_pieces(x: Node) -> _Pieces | None:
    if x.op is prims.CONCAT:
        axis, first = x.attrs["axis"], x.inputs[0]
        is_cache = isinstance(first.shape[axis], Node) and _is_of_input(first)
        is_even = len({replaced(piece.shape, axis) for piece in x.inputs}) == 1
        return _Pieces(list(x.inputs), axis) if is_cache and is_even else None
    if (repeated := _with_repeated_heads(x)) is not None:
        found = _in_pieces(repeated)
        is_plain = found and found.repeats == 1 and found.axis > _HEADS
        return found._replace(repeats=x.extents[_HEADS] // repeated.extents[_HEADS]) if found and is_plain else None
    found = _in_pieces(x.inputs[0]) if x.op in (prims.PERMUTE, prims.RESHAPE) else None
    if found and x.op is prims.PERMUTE:
        axes = x.attrs["axes"]
        if found.repeats == 1 or axes[: _HEADS + 1] == (0, _HEADS):
            return found.mapped(lambda piece: ops.permute(piece, axes), axes.index(found.axis))
    elif found and found.repeats == 1:
        tail = x.inputs[0].shape[found.axis :]
        if x.shape[-len(tail) :] == tail:
            head = x.shape[: x.rank - len(tail)]
            return found.mapped(lambda piece: ops.reshape(piece, (*head, *piece.shape[found.axis :])), len(head))
    return None


def _is_of_input(x: Node) -> bool:
    return x.op is prims.TRIM or (x.op is prims.SLICE and x.inputs[0].op is prims.INPUT)


def _with_repeated_heads(x: Node) -> Node | None:
    """The tensor whose heads `x` has several times each, as in grouped-query attention."""
    if x.rank != 4 or not x.inputs or not isinstance(heads := x.shape[_HEADS], int):
        return None
    source = x.inputs[0]
    if x.op is prims.GATHER and x.attrs["axis"] == _HEADS and x.inputs[1].is_constant and source.rank == 4:
        own = source.shape[_HEADS]
        is_even = isinstance(own, int) and x.inputs[1].value.tolist() == [at * own // heads for at in range(heads)]
        return source if is_even and isinstance(own, int) and heads > own and heads % own == 0 else None
    if x.op is prims.RESHAPE and source.op is prims.EXPAND and source.rank == 5:
        single = source.inputs[0]
        if single.shape == replaced(source.shape, 2, 1) and source.shape[:1] + source.shape[3:] == _headless(x):
            return ops.squeeze(single, 2)
    return None


def _headless(x: Node) -> tuple[Size, ...]:
    return replaced(x.shape, _HEADS)
