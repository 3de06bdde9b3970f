"""Batches the copies of an unrolled loop.

Before: `concat([f(x[:, 1]), f(x[:, 2]), ..., f(x[:, 90])])`, 90 times the nodes of `f`.
After:  `f(x[:, 1:91].T)`, with the loop as a first axis.

Where `f` works row by row, its copies may differ in length: `concat([f(a), f(b)])` becomes `f(concat([a, b]))`.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, at, constant, make, order, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_FEWEST_COPIES = 4
_SMALL_COPY = 1 << 16  # elements; on larger tensors a node's overhead does not matter

_OWN_RULES = (prims.GATHER, prims.EXPAND, prims.RESHAPE, prims.COUNT)  # batched by more than their attributes

Copies = tuple[Node, ...]


@graph_pass(requires=Stage.STATIC)
def batch_loops(program: Program, context: Context) -> Program:
    """A trial shows which copies are read by others too. Those are stacked, not computed a second time."""
    roots = program.roots
    trial = _Batcher().run(roots, ())
    remaining = set(order(trial[root] for root in roots))
    return program.mapped(_Batcher().run(roots, {old for old, new in trial.items() if new in remaining}))


class _Batcher:
    def __init__(self) -> None:
        self._staying: set[Node] = set()
        self._batched: dict[Copies, Node] = {}
        self._lengths: set[int] = set()
        self._depths: dict[Node, int] = {}
        memo = Memo()
        self._join, self._batch = memo.remembering(self._joined), memo.remembering(self._stacked)

    def run(self, roots: Sequence[Node], staying: Container[Node]) -> dict[Node, Node]:
        new: dict[Node, Node] = {}
        for node in order(roots):
            inputs = tuple(new[x] for x in node.inputs)
            is_loop = node.op is prims.CONCAT and node.attrs["axis"] == 0 and len(inputs) >= _FEWEST_COPIES
            with at(node.line):
                new[node] = self._join(inputs) if is_loop else remake(node, inputs, node.shape)
            if node in staying:
                self._staying.add(new[node])
        return new

    def _joined(self, pieces: Copies) -> Node:
        """The pieces end to end."""
        first = pieces[0]
        shape = ops.replaced(first.shape, 0, sum(piece.dims[0] for piece in pieces))
        if self._are_one_step(pieces):
            return ops.reshape(self._batch(pieces), shape)
        if carriers := self._row_inputs(pieces):
            columns = enumerate(zip(*(piece.inputs for piece in pieces), strict=True))
            return remake(first, [self._join(c) if place in carriers else c[0] for place, c in columns], shape)
        return ops.concat(pieces, 0)

    def _row_inputs(self, pieces: Copies) -> list[int] | None:
        """The inputs that hold the rows, if all pieces are the same row-wise operator."""
        carriers = pieces[0].row_inputs
        is_small = all(math.prod(x.dims) <= _SMALL_COPY for x in (*pieces, *pieces[0].inputs))
        if not carriers or not is_small or len(set(pieces)) < len(pieces) or self._staying.issuperset(pieces):
            return None

        def outline(node: Node) -> object:
            inputs = [(x.shape[1:], x.dtype) if place in carriers else x for place, x in enumerate(node.inputs)]
            return node.op, node.attrs, node.shape[1:], node.dtype, node.row_inputs, inputs

        is_one_step = all(outline(piece) == outline(pieces[0]) for piece in pieces)
        return carriers if is_one_step and not self._feed_each_other(pieces) else None

    def _feed_each_other(self, pieces: Copies) -> bool:
        shallowest = min(map(self._depth, pieces))
        below, waiting = set(), [x for piece in pieces for x in piece.inputs]
        while waiting:
            if (node := waiting.pop()) not in below and self._depth(node) >= shallowest:
                below.add(node)
                waiting += node.inputs
        return not below.isdisjoint(pieces)

    def _depth(self, node: Node) -> int:
        for below in order([node], self._depths) if node not in self._depths else ():
            self._depths[below] = 1 + max([self._depths[x] for x in below.inputs], default=0)
        return self._depths[node]

    def _are_one_step(self, copies: Copies) -> bool:
        """Whether all are the same operator on inputs of the same shapes, and none feeds another."""
        first = copies[0]
        if not (first.has(Trait.POINTWISE) or first.op.batched or first.op in _OWN_RULES):
            return False

        def outline(node: Node) -> object:
            return (
                node.op,
                node.attrs,
                node.shape,
                node.dtype,
                [(x.shape, x.dtype) for x in node.inputs],
                self._depth(node),
            )

        if self._staying.issuperset(copies) or any(outline(copy) != outline(first) for copy in copies):
            return False
        varying = [x for place, x in enumerate(first.inputs) if any(copy.inputs[place] is not x for copy in copies)]
        if first.op is prims.CONCAT and len(varying) > len(copies):  # stacking its inputs would add nodes
            return False
        if first.op is prims.GATHER and len(varying) == 2 and first.inputs[0].rank > 1:
            return False
        return bool(varying) and all(math.prod(x.dims) <= _SMALL_COPY for x in (first, *varying))

    def _stacked(self, copies: Copies) -> Node:
        shape = (len(copies), *copies[0].shape)
        if all(copy.is_constant for copy in copies):
            batch = constant(torch.stack([copy.value for copy in copies]))
        elif len(set(copies)) == 1:
            batch = ops.expand(ops.unsqueeze(copies[0], 0), shape)
        elif loops := self._earlier_loops(copies):
            batch = ops.concat(loops, 0)
        elif self._are_one_step(copies):
            batch = self._step(copies)
        else:
            batch = ops.reshape(ops.concat(copies, 0), shape) if copies[0].shape else ops.stack(copies, 0)
        self._batched[copies] = batch
        self._lengths.add(len(copies))
        return batch

    def _earlier_loops(self, copies: Copies) -> list[Node]:
        """For a loop around loops, as over images and their classes: the inner ones, if they are batched."""
        for length in sorted(self._lengths):
            loops = [self._batched.get(copies[start : start + length]) for start in range(0, len(copies), length)]
            if None not in loops:
                return list(filter(None, loops))
        return []

    def _step(self, copies: Copies) -> Node:
        first, shape = copies[0], (len(copies), *copies[0].shape)
        columns = list(zip(*(copy.inputs for copy in copies), strict=True))
        if first.op is prims.GATHER:
            return self._gather(columns, first.attrs["axis"], shape)
        if first.has(Trait.POINTWISE) or first.op is prims.EXPAND:
            inputs = [c[0] if len(set(c)) == 1 else _with_rank(self._batch(c), len(shape)) for c in columns]
            return ops.expand(inputs[0], shape) if first.op is prims.EXPAND else remake(first, inputs, shape)
        inputs = [self._batch(column) for column in columns]
        if first.op is prims.RESHAPE:
            return ops.reshape(inputs[0], shape)
        if first.op is prims.COUNT:
            return ops.reduce(ops.cast(inputs[0], torch.int64), "sum", [1])
        assert first.op.batched
        return make(first.op, inputs, shape, first.dtype, **(dict(first.attrs) | first.op.batched(first)))

    def _gather(self, columns: Sequence[Copies], axis: int, shape: Sequence[Size]) -> Node:
        tables, indices = columns
        if len(set(indices)) == 1:
            return ops.gather(self._batch(tables), indices[0], axis + 1)
        index = self._batch(indices)
        if len(set(tables)) > 1:
            flat = ops.reshape(index, (shape[0], math.prod(indices[0].dims)))
            return ops.reshape(ops.gather_elements(self._batch(tables), flat, 1), shape)
        if index.is_constant and index.rank == 1 and bool((index.value.diff() == 1).all()):
            return ops.narrow(ops.move_axis(tables[0], axis, 0), 0, int(index.value[0]), shape[0])
        return ops.move_axis(ops.gather(tables[0], index, axis), axis, 0)


def _with_rank(batch: Node, rank: int) -> Node:
    return ops.reshape(batch, (batch.shape[0], *[1] * (rank - batch.rank), *batch.shape[1:]))
