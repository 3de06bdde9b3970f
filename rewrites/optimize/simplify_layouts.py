"""Moves less data.

Before: `cat([a, b])[:len(a)]`; `x.view(n, 9, 91, h, w).permute(0, 3, 4, 1, 2)`; `column[:, None] * 2`
After:  `a`; `x.permute(0, 2, 3, 1)` reshaped, which runtimes fuse with a convolution; `(column * 2)[:, None]`

Before: `where(is_real, a @ b, 0)`, on a large product. After: `where(is_real, a, 0) @ where(is_real, b, 0)`.
"""

from __future__ import annotations

import itertools
import math

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, remake, scalar
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass


@graph_pass(requires=Stage.STATIC)
def simplify_layouts(program: Program, context: Context) -> Program:
    runs: set[Node] = set()  # concats that stand for a slice; writes to one row after another nest them

    def replace(node: Node) -> Node:
        if node.op is prims.SLICE and (pieces := _pieces_within(node)):
            runs.add(run := ops.concat(pieces, node.attrs["axis"]))
            return run
        if node.op is prims.CONCAT:
            parts = [
                x.inputs if x in runs and x.op is prims.CONCAT and x.attrs == node.attrs else [x] for x in node.inputs
            ]
            return ops.concat(list(itertools.chain(*parts)), node.attrs["axis"])
        return _simplified(node)

    return program.transformed(replace)


def _simplified(node: Node) -> Node:
    if node.op is prims.RESHAPE:
        return ops.reshape(node.inputs[0], node.shape)
    if node.op is prims.PERMUTE:
        return _on_unsplit_axes(node) or node
    if node.op is prims.WHERE and (product := _zeroed_factors(node)):
        return product
    # onnxruntime applies a scalar to a column one entry at a time, 30 times slower than to a vector.
    if node.has(Trait.POINTWISE) and node.rank > 1 and _entries(node) == node.dims[0] > 1:
        vectors = [ops.flatten(x) if x.shape else x for x in node.inputs]
        return ops.reshape(remake(node, vectors, node.shape[:1]), node.shape)
    return node


def _zeroed_factors(node: Node) -> Node | None:
    is_real, shaped, fill = node.inputs
    product = shaped.inputs[0] if shaped.op is prims.RESHAPE else shaped
    if (
        product.op is not prims.MATMUL
        or product.rank < 3
        or shaped.shape != node.shape
        or fill is not scalar(0, node.dtype)
    ):
        return None
    by_first_axis = (node.shape[0], *[1] * (node.rank - 1))
    if is_real.shape != by_first_axis or product.shape[0] != node.shape[0]:
        return None
    factors = [ops.where(ops.along(ops.flatten(is_real), 0, product.rank), x, fill) for x in product.inputs]
    if 2 * sum(map(_entries, factors)) >= _entries(node):
        return None
    if node.shape == ops.replaced(product.shape, 0, node.shape[0], 1):  # a last reshape would copy an output
        factors = [ops.unsqueeze(x, 1) for x in factors]
    return ops.reshape(ops.matmul(*factors), node.shape)


def _entries(node: Node) -> int:
    return math.prod(node.dims)


def _pieces_within(node: Node) -> list[Node]:
    """What a slice takes of a concat; nothing if that would cut a piece which is not a mere fill."""
    joined, axis, start = node.inputs[0], node.attrs["axis"], node.attrs["start"]
    if joined.op is not prims.CONCAT or joined.attrs["axis"] != axis or node.attrs["step"] != 1:
        return []
    pieces = []
    for piece in joined.inputs:
        first, end = max(start, 0), min(start + node.dims[axis], piece.dims[axis])
        if first < end:
            pieces.append(ops.narrow(piece, axis, first, end - first))
            if pieces[-1] is not piece and piece.op not in (prims.EXPAND, prims.CONSTANT):
                return []
        start -= piece.dims[axis]
    return pieces


def _on_unsplit_axes(node: Node) -> Node | None:
    """The same permutation of the tensor before a reshape, if the parts of each of its axes stay together."""
    split = node.inputs[0]
    moved = [axis for axis in node.attrs["axes"] if split.dims[axis] != 1]
    if moved == sorted(moved):
        return ops.reshape(split, node.shape)
    if split.op is not prims.RESHAPE:
        return None
    whole = split.inputs[0]
    if (whole.rank, split.rank) == (3, 4):  # the heads of attention, which runtimes fuse only in this form
        return None
    parts = _parts_of_axes(whole.dims, split.dims)
    if parts is None:
        return None
    ranked = sorted(parts, key=lambda axis: moved.index(parts[axis][0]))
    if [part for axis in ranked for part in parts[axis]] != moved:
        return None
    axes = [ranked.pop(0) if axis in parts else axis for axis in range(whole.rank)]
    return ops.reshape(ops.permute(whole, axes), node.shape)


def _parts_of_axes(whole: tuple[int, ...], split: tuple[int, ...]) -> dict[int, list[int]] | None:
    """The axes of `split` that make up each axis of `whole`, leaving out those of size 1."""
    remaining = [axis for axis, size in enumerate(split) if size != 1]
    parts: dict[int, list[int]] = {}
    for axis, size in enumerate(whole):
        while size > 1:
            size, rest = divmod(size, split[remaining[0]])
            if rest:
                return None
            parts.setdefault(axis, []).append(remaining.pop(0))
    return parts
