"""Works on the rows that are taken only.

Before: `decode(all_boxes)[best]`. After: `decode(all_boxes[best])`.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.analysis.rows import takes_rows
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, at, remake, transform, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_SAVING = 4  # the table has at least this many times the rows that are taken of it
_WORTHWHILE = 4096  # elements; on a smaller table, more nodes cost more than fewer rows save


def _composed(node: Node) -> Node:
    """Rows of rows, also through a reshape that only merges the axes of the first index."""
    while takes_rows(node):
        table, index = node.inputs
        inner = table.inputs[0] if table.op is prims.RESHAPE else table
        if (
            not takes_rows(inner)
            or inner.inputs[0].shape[1:] != table.shape[1:]
            or math.prod(index.dims) >= table.dims[0]
        ):
            break
        node = ops.gather(inner.inputs[0], ops.gather(ops.flatten(inner.inputs[1]), index, 0), 0)
    return node


@graph_pass(requires=Stage.STATIC)
def take_rows_early(program: Program, context: Context) -> Program:
    roots = program.roots
    composed = transform(roots, _composed)
    used_by = users(composed[root] for root in roots)

    @Memo().remembering
    def rows_of(x: Node, index: Node) -> Node:
        carriers = None if x.op is prims.ROI_ALIGN else x.row_inputs
        if carriers is None:
            return ops.gather(x, index, 0)
        inputs = [rows_of(part, index) if place in carriers else part for place, part in enumerate(x.inputs)]
        return remake(x, inputs, ops.replaced(x.shape, 0, index.shape[0]))

    new: dict[Node, Node] = {}
    for node in used_by:
        table = node.inputs[0] if takes_rows(node) else None
        if table and math.prod(table.dims) >= _WORTHWHILE and _is_barely_read(table, used_by[table]):
            new = transform(node.inputs, given=new)
            with at(node.line):
                new[node] = ops.reshape(rows_of(new[table], ops.flatten(new[node.inputs[1]])), node.shape)
    new = transform((composed[root] for root in roots), given=new)
    return program.mapped(composed).mapped(new)


def _is_barely_read(table: Node, readers: list[Node]) -> bool:
    if len(readers) > 4 or not all(takes_rows(reader) and reader.inputs[0] is table for reader in readers):
        return False
    return _SAVING * sum(math.prod(reader.inputs[1].dims) for reader in readers) <= table.dims[0]
