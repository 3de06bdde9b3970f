"""Parts of shape rules.

A rule gives the shape that a node must have, and raises `Misfit` where its inputs do not fit together. It sees a
size that depends on the data as None, which fits any: whether two such sizes agree is checked at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillgraph.rewrites.ir.node import Node

KnownSize = int | None
KnownShape = tuple[KnownSize, ...]
ShapeRule = Callable[["Node"], KnownShape]


class Misfit(Exception):
    pass


def expect(holds: bool, problem: str) -> None:
    if not holds:
        raise Misfit(problem)


def known_shape(node: Node) -> KnownShape:
    """Also the rule of a primitive whose builder is told the shape."""
    return tuple(size if isinstance(size, int) else None for size in node.shape)


def agree(a: KnownShape, b: KnownShape) -> bool:
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b, strict=True))


def within(a: KnownShape, b: KnownShape) -> bool:
    return len(a) == len(b) and all(m is None or n is None or m <= n for m, n in zip(a, b, strict=True))


def broadcast(*shapes: KnownShape) -> KnownShape:
    rank = max(map(len, shapes))
    result: list[KnownSize] = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        fixed = set(column) - {1, None}
        expect(len(fixed) <= 1, "the inputs do not broadcast")
        result.append(fixed.pop() if fixed else None if None in column else 1)
    return tuple(result)


def with_axis(x: Node, axis: int, *new: KnownSize) -> KnownShape:
    """The shape of `x`, with `new` in the place of `axis`."""
    expect(0 <= axis < x.rank, f"an input has no axis {axis}")
    return (*known_shape(x)[:axis], *new, *known_shape(x)[axis + 1 :])


def as_first_input(node: Node) -> KnownShape:
    expect(0 <= node.attrs["axis"] < node.inputs[0].rank, "the input has no such axis")
    return known_shape(node.inputs[0])


def expect_ranks(node: Node, *ranks: int) -> None:
    expect(
        all(x.rank == rank for x, rank in zip(node.inputs, ranks, strict=False)), f"the inputs' ranks are not {ranks}"
    )
