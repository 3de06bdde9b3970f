"""Gives a list no more slots on one side of a branch than its condition allows there.

Before: `x.topk(16) if len(x) > 16 else f(x)`, with all of the slots of `x` in `f`. After: `... else f(x[:16])`.
"""

from __future__ import annotations

from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.analysis.guards import find_guards
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt, remake, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_MOST_ROUNDS = 64


@graph_pass(requires=Stage.CAPTURED)
def bound_by_branches(program: Program, context: Context) -> Program:
    for _ in range(_MOST_ROUNDS):
        if (bounded := _with_one_side_bounded(program)) is None:
            break
        program = bounded
    return program.transformed(_with_short_sides)


def _with_short_sides(node: Node) -> Node:
    if node.op is not prims.BRANCH:
        return node
    condition, *sides = node.inputs
    for axis, most in enumerate(map(sizes.high, node.shape)):
        sides = [ops.narrow(x, axis, 0, sizes.minimum(x.shape[axis], most)) for x in sides]
    return remake(node, [condition, *sides], node.shape)


def _with_one_side_bounded(program: Program) -> Program | None:
    """None if no product or convolution rests on a size that its side bounds."""
    guards = find_guards(program.roots, with_parts=True)
    for node in (x for x in guards if guards[x] and macs_of(x)):
        own = {size for x in node.inputs for size in x.shape if isinstance(size, Node)}
        for literal in sorted(guards[node], key=lambda literal: literal[0].serial) if own else ():
            if (ceiling := sizes.ceiling(*literal)) and any(sizes.capped(size, *ceiling) is not size for size in own):
                return _bounded(program, {x for x, guard in guards.items() if literal in guard}, *ceiling)
    return None


def _bounded(program: Program, side: set[Node], subject: Node, most: int) -> Program:
    """`side` has the nodes that matter only where `subject` is at most `most`."""
    new = transform([subject])

    def entering(x: Node) -> Node:
        result = new[x] if x.shape else sizes.node(sizes.capped(new[x], subject, most))
        for axis, size in enumerate(result.shape):
            result = ops.narrow(result, axis, 0, sizes.capped(size, subject, most))
        return result

    for node in order(program.roots, new):
        with at(node.line):
            given = {x: entering(x) if node in side and x not in side else new[x] for x in node.needs}
            new[node] = rebuilt(node, given)
    return program.mapped(new)
