"""Gives a list no more slots on one side of a branch than its condition allows there.

Before: `x.topk(16) if len(x) > 16 else f(x)`, with all of the slots of `x` in `f`. After: `... else f(x[:16])`.
"""

from __future__ import annotations

from collections.abc import Callable

from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.analysis.guards import find_guards
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, as_size, at, order, rebuilt, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_SIZE_ARITHMETIC = (prims.POLYNOMIAL, prims.MINIMUM, prims.MAXIMUM, prims.DIV, prims.MOD, prims.WHERE)


@graph_pass(requires=Stage.CAPTURED)
def bound_by_branches(program: Program, context: Context) -> Program:
    while bounded := _with_one_side_bounded(program):
        program = bounded
    return program.transformed(_with_short_sides)


def _with_short_sides(node: Node) -> Node:
    if node.op is not prims.BRANCH:
        return node
    condition, *sides = node.inputs
    for axis, most in enumerate(map(sizes.high, node.shape)):
        sides = [ops.narrow(x, axis, 0, sizes.minimum(x.shape[axis], most)) for x in sides]
    return remake(node, [condition, *sides], node.shape)


def _capping(subject: Node, most: int) -> Callable[[Size], Size]:
    """Gives a size as it is where `subject` is at most `most`."""

    @Memo().remembering
    def capped(size: Size) -> Size:
        if size is subject:
            return sizes.minimum(size, most)
        if isinstance(size, int) or size.shape or size.is_float or size.op not in _SIZE_ARITHMETIC:
            return size
        return remake(size, [sizes.node(capped(x)) for x in size.inputs], ())

    return capped


def _with_one_side_bounded(program: Program) -> Program | None:
    """None if no product or convolution would get fewer slots."""
    guards = find_guards(program.roots)
    for node in (x for x in guards if guards[x] and macs_of(x) and not all(y.is_static for y in x.inputs)):
        for literal in sorted(guards[node], key=lambda literal: literal[0].serial):
            if ceiling := sizes.ceiling(*literal):
                capped = _capping(*ceiling)
                if macs_of(node, lambda size, capped=capped: sizes.high(capped(size))) < macs_of(node):  # type: ignore[misc]
                    return _bounded(program, {x for x, guard in guards.items() if literal in guard}, *ceiling)
    return None


def _bounded(program: Program, side: set[Node], subject: Node, most: int) -> Program:
    """`side` has the nodes that matter only where `subject` is at most `most`."""
    new: dict[Node, Node] = {}
    capped: Callable[[Size], Size] | None = None

    def entering(x: Node) -> Node:
        assert capped
        result = new[x] if x.shape else sizes.node(capped(new[x]))
        for axis, size in enumerate(result.shape):
            result = ops.narrow(result, axis, 0, as_size(capped(size)))
        return result

    for node in order([subject, *program.roots]):
        with at(node.line):
            if node in side and capped:
                new[node] = rebuilt(node, {x: new[x] if x in side else entering(x) for x in node.needs})
            else:
                new[node] = rebuilt(node, new)
        capped = _capping(new[node], most) if node is subject else capped
    return program.mapped(new)
