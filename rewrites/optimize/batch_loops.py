"""Batches the copies of an unrolled loop.

Before: `concat([f(x[:, 1]), f(x[:, 2]), ..., f(x[:, 90])])`, 90 times the nodes of `f`.
After:  `f(x[:, 1:91].T)`, with the loop as a first axis.

Where `f` works row by row, its copies may differ in length: `concat([f(a), f(b)])` becomes `f(concat([a, b]))`.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Container, Hashable, Mapping, Sequence, Sized

import torch

from stillgraph.rewrites.batching import rules  # noqa: F401  (they register)
from stillgraph.rewrites.batching.mapper import BATCHING_RULES, Mapper
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, at, constant, make, order, remake, transform
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_FEWEST_COPIES = 4
_SMALL_COPY = 1 << 16  # elements; on larger tensors a node's overhead does not matter

_MANY_COPIES, _LARGEST_BATCH = 8, 1 << 26  # so many are batched up to this size, for the small steps behind them
_OWN_RULES = (prims.GATHER, prims.EXPAND, prims.RESHAPE, prims.COUNT)  # batched by more than their attributes

_AS_IN_A_BATCH = (prims.PAD, prims.POLYNOMIAL, prims.GRID_SAMPLE)  # by the rules for `dynamic_batch`
Copies = tuple[Node, ...]


@graph_pass(requires=Stage.STATIC)
def batch_loops(program: Program, context: Context) -> Program:
    """A trial shows which copies are read by others too. Of many, those read the batch; a few are only stacked."""
    roots, first, second = program.roots, _Batcher(), _Batcher()
    trial = first.run(roots, ())
    remaining = set(order((trial[root] for root in roots), first.places))
    program = program.mapped(second.run(roots, {old for old, new in trial.items() if new in remaining}))
    return program.mapped(_read_from_batches(program.roots, second.places))


def _read_from_batches(roots: Sequence[Node], places: Mapping[Node, tuple[Node, int]]) -> dict[Node, Node]:
    outside = order(roots, places)
    read = [x for x in dict.fromkeys((*roots, *(x for node in outside for x in node.inputs))) if x in places]
    given = {node: node for node in order(places[x][0] for x in read)}
    for copy in (x for x in read if x not in given):
        with at(copy.line):
            given[copy] = ops.pick(places[copy][0], 0, places[copy][1])
    return transform(roots, given=given)


class _Batcher:
    def __init__(self) -> None:
        self._staying: set[Node] = set()
        self._batched: dict[Copies, Node] = {}
        self._lengths: set[int] = set()
        self.places: dict[Node, tuple[Node, int]] = {}  # of each of many copies, in the batch that computes it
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
        are_many_alike = len(pieces) >= _MANY_COPIES and len({piece.shape for piece in pieces}) == 1
        if self._are_one_step(pieces) or (are_many_alike and self._in_batches(pieces)):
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

    def _outline(self, node: Node) -> Hashable:
        inputs = tuple((x.shape, x.dtype) for x in node.inputs)
        return node.op, tuple(node.attrs.items()), node.shape, node.dtype, inputs, self._depth(node)

    def _are_one_step(self, copies: Copies) -> bool:
        """Whether all are the same operator on inputs of the same shapes, and none feeds another."""
        first = copies[0]
        if not (first.has(Trait.POINTWISE) or first.op.batched or first.op in _OWN_RULES + _AS_IN_A_BATCH):
            return False

        if self._staying.issuperset(copies) or len(set(map(self._outline, copies))) > 1:
            return False
        varying = [x for place, x in enumerate(first.inputs) if any(copy.inputs[place] is not x for copy in copies)]
        if first.op is prims.CONCAT and len(varying) > len(copies):  # stacking its inputs would add nodes
            return False
        if _takes_rule_of_batch(first, varying) and len(set(first.inputs)) < len(first.inputs):
            return False
        largest = _SMALL_COPY if len(copies) < _MANY_COPIES else max(_SMALL_COPY, _LARGEST_BATCH // len(copies))
        return bool(varying) and all(math.prod(x.dims) <= largest for x in (first, *varying))

    def _stacked(self, copies: Copies) -> Node:
        shape = (len(copies), *copies[0].shape)
        if all(copy.is_constant for copy in copies):
            batch = constant(torch.stack([copy.value for copy in copies]))
        elif len(set(copies)) == 1:
            batch = ops.expand(ops.unsqueeze(copies[0], 0), shape)
        elif loops := self._earlier_loops(copies):
            batch = ops.concat(loops, 0)
        elif len(copies) >= _MANY_COPIES and (parts := self._in_batches(copies)):
            batch = self._from_parts(copies, parts)
        elif self._are_one_step(copies):
            batch = self._step(copies)
            if len(copies) >= _MANY_COPIES:
                self.places |= {copy: (batch, place) for place, copy in enumerate(copies)}
        else:
            batch = _stack(copies)
        self._batched[copies] = batch
        self._lengths.add(len(copies))
        return batch

    def _in_batches(self, copies: Copies) -> list[Node]:
        """Batches that hold most of these, if they are of several kinds, repeat, or have been batched before."""
        kinds: dict[object, dict[Node, None]] = {}
        for copy in (x for x in copies if x not in self.places):
            kinds.setdefault(self._outline(copy), {})[copy] = None
        for alike in map(tuple, kinds.values()):
            if len(copies) > len(alike) >= _MANY_COPIES and self._are_one_step(alike):
                self._batch(alike)
        return list({self.places[copy][0]: None for copy in copies if copy in self.places})

    def _from_parts(self, copies: Copies, batches: Sequence[Node]) -> Node:
        others = tuple(dict.fromkeys(copy for copy in copies if copy not in self.places))
        parts = [*batches, _stack(others)] if others else batches
        starts = dict(zip(parts, itertools.accumulate((part.dims[0] for part in parts), initial=0), strict=False))
        places = ChainMap({copy: (parts[-1], place) for place, copy in enumerate(others)}, self.places)
        whole, rows = ops.concat(parts, 0), [starts[places[copy][0]] + places[copy][1] for copy in copies]
        return whole if rows == list(range(whole.dims[0])) else ops.gather(whole, constant(torch.tensor(rows)), 0)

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
        varying = [column for column in columns if len(set(column)) > 1]
        if _takes_rule_of_batch(first, varying):
            mapper = Mapper(len(copies), {column[0]: self._batch(column) for column in varying})
            return ops.reshape(BATCHING_RULES[first.op](mapper, first), shape)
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


def _stack(copies: Copies) -> Node:
    return (
        ops.reshape(ops.concat(copies, 0), (len(copies), *copies[0].shape)) if copies[0].shape else ops.stack(copies, 0)
    )


def _takes_rule_of_batch(step: Node, varying: Sized) -> bool:
    return step.op in _AS_IN_A_BATCH or (step.op is prims.GATHER and len(varying) == 2 and step.inputs[0].rank > 1)


def _with_rank(batch: Node, rank: int) -> Node:
    return ops.reshape(batch, (batch.shape[0], *[1] * (rank - batch.rank), *batch.shape[1:]))
