"""Gives each draw one tensor of noise, of which each use takes its corner.

Before: `noise(draw=0)[8]`, `noise(draw=0)[5]`. After: `n = noise(draw=0)[8]`, `n[:5]`.
"""

from __future__ import annotations

from collections.abc import Hashable

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, order, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


def _draw_of(node: Node) -> Hashable:
    return *node.attrs.values(), node.rank


@graph_pass(requires=Stage.STATIC)
def share_noise(program: Program, context: Context) -> Program:
    largest: dict[Hashable, tuple[int, ...]] = {}
    for node in order(program.roots):
        if node.op is prims.NOISE:
            largest[_draw_of(node)] = tuple(map(max, largest.get(_draw_of(node), node.dims), node.dims))

    def replace(node: Node) -> Node:
        if node.op is not prims.NOISE:
            return node
        corner = remake(node, (), largest[_draw_of(node)])
        for axis, size in enumerate(node.dims):
            corner = ops.narrow(corner, axis, 0, size)
        return corner

    return program.transformed(replace) if largest else program
