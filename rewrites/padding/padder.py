"""Applies the padding rules, and gives them what they share.

Real entries come first on each axis. What follows may hold anything, NaN included, so a rule
that reads across an axis fills it first.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from stillgraph._base.refusals import Unsupported
from stillgraph._base.targets import Target
from stillgraph.rewrites.analysis import size_ranges
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, at, order
from stillgraph.rewrites.ir.primitives.record import Primitive
from stillgraph.rewrites.planning.limits import Slots

MAX_TENSOR_BYTES = 8 << 30
_KEEPING_A_TAIL = (prims.RESHAPE, prims.EXPAND)

PaddingRule = Callable[["Padder", Node], Node]
RULES: dict[Primitive, PaddingRule] = {}


def rule(*primitives: Primitive) -> Callable[[PaddingRule], PaddingRule]:
    def register(function: PaddingRule) -> PaddingRule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def fit(data: Node, extents: Sequence[int]) -> Node:
    """`data` cut or padded to `extents`."""
    for axis, extent in enumerate(extents):
        data = ops.narrow(data, axis, 0, min(extent, data.dims[axis]))
    return ops.pad(data, [0] * data.rank, extents, 0)


def _tight(size: Node, static: Node) -> Node:
    """With the largest value that this file's capacities allow, as 224 for `n + -n % 7` with `n` up to 224."""
    is_derived = size.op is prims.SIZE and "given" not in size.attrs
    found = size_ranges.range_of(static) if is_derived or size_ranges.may_cancel(size) else None
    return ops.minimum(static, found[1]) if found and 0 < found[1] < static.bounds[1] else static


def _moves_to(node: Node) -> list[Node]:
    """The node, and those that it is a transpose, a repetition or a reshape of, with each entry's padding as it was."""
    chain = [node]
    while node.op is prims.PERMUTE or (node.op in _KEEPING_A_TAIL and _tail(node) == _tail(node.inputs[0])):
        chain.append(node := node.inputs[0])
    return chain


def _tail(node: Node) -> list[Size]:
    """Its sizes from the first that varies."""
    return list(itertools.dropwhile(lambda size: isinstance(size, int), node.shape))


class Padder:
    """Maps each node of a dynamic graph to a static one that holds it."""

    def __init__(self, plan: Mapping[Node, Slots], target: Target) -> None:
        self.target = target
        self.static: dict[Node, Node] = {}
        self.unclamped: dict[Node, Node] = {}
        self._plan = plan

    def run(self, roots: Iterable[Node]) -> None:
        nodes = order(roots, self.static)
        in_shapes = {size for node in nodes for size in node.shape}
        for node in nodes:
            with at(node.line):
                self.static[node] = _tight(node, self._padded(node)) if node in in_shapes else self._padded(node)

    def _padded(self, node: Node) -> Node:
        self._check_memory(node)
        data = fit(RULES[node.op](self, node), self.extents(node))
        if node in self._plan:
            self.unclamped[node] = data
            if self._plan[node].capacity < self._plan[node].bound:
                return ops.minimum(data, self._plan[node].capacity)
        return data

    def _check_memory(self, node: Node) -> None:
        needed = math.prod(self.extents(node)) * node.dtype.itemsize
        if needed > MAX_TENSOR_BYTES:
            raise Unsupported(
                f"A tensor of shape {list(self.extents(node))} would take {needed / 2**30:.1f} GiB, "
                f"and the limit for one tensor is {MAX_TENSOR_BYTES >> 30} GiB.",
                "Lower the capacity, or the size of the input.",
                node.line,
            )

    def __getitem__(self, node: Node) -> Node:
        return self.static[node]

    def size(self, size: Size) -> Size:
        """A size's value at run time."""
        return size if isinstance(size, int) else as_size(self.static[size])

    def capacity(self, size: Size) -> int:
        return size if isinstance(size, int) else max(sizes.high(self.static[size]), 1)

    def extents(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self.capacity, node.shape))

    def real(self, node: Node, axes: Iterable[int] | None = None) -> Node | None:
        """A mask of the entries that are real along `axes`; None where all are."""
        masks = [
            ops.along(ops.lt(ops.iota(self.capacity(size)), self.static[size]), axis, node.rank)
            for axis in (range(node.rank) if axes is None else axes)
            if isinstance(size := node.shape[axis], Node)
        ]
        return functools.reduce(ops.both, masks) if masks else None

    def filled(self, node: Node, value: ops.Operand, axes: Iterable[int] | None = None) -> Node:
        """The node's data with `value` in the padding of `axes`."""
        real = self.real(node, axes)
        if real is None:
            return self[node]
        *moves, source = _moves_to(node)
        if source.attrs.get("has_zeros") and isinstance(value, int) and value == 0:
            return self[node]
        is_repeated = any(move.op is prims.EXPAND for move in moves)
        if is_repeated and not isinstance(value, Node) and sum(isinstance(size, Node) for size in node.shape) == 1:
            return functools.reduce(self._moved, reversed(moves), self.filled(source, value))
        return ops.where(real, self[node], value)

    def _moved(self, data: Node, move: Node) -> Node:
        if move.op is prims.PERMUTE:
            return ops.permute(data, move.attrs["axes"])
        return (ops.expand if move.op is prims.EXPAND else ops.reshape)(data, self.extents(move))

    def aligned(self, x: Node, result: Node, data: Node | None = None, skip: Sequence[int] = ()) -> Node:
        """`x` with the capacities of a `result` into which it broadcasts, except on its axes `skip`."""
        data = self[x] if data is None else data
        extents = self.extents(result)[result.rank - x.rank :]
        kept = [size == 1 or axis in skip for axis, size in enumerate(x.shape)]
        return fit(data, [own if keep else new for own, new, keep in zip(data.dims, extents, kept, strict=True)])
