"""Puts a tensor together once, where a loop has written or appended one row after another.

Before: `for i in range(n): out[i] = f(x[i])`, which copies all of `out` in each turn, and again for each way out.
After:  `where(iota < n, concat([f(x[0]), f(x[1]), ...]), out)`. Turns that keep to their rows are independent.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, order, rebuilt, scalar, users
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass

_FEWEST_WRITES = 4
_MOST_ROWS = 1024
_DEEPEST_CHOICE = 3


class _Source(NamedTuple):
    table: Node
    place: int


@dataclass(frozen=True, eq=False)
class _Choice:
    """One row if `condition` and the conditions of `inner` hold, else another."""

    condition: Node
    inner: _Choice | None
    chosen: _Row
    other: _Row
    depth: int

    def holds(self) -> Node:
        """From the outermost on, so that the rows share the work."""
        result, choice = self.condition, self.inner
        while choice:
            result, choice = ops.both(result, choice.condition), choice.inner
        return result


_Row = _Source | _Choice


def _depth(row: _Row) -> int:
    return row.depth if isinstance(row, _Choice) else 0


def _takes_chosen(row: _Row, pair: _Choice) -> Node | None:
    """Where `row` is the chosen one of that pair, if it is always one of the two."""
    if row in (pair.chosen, pair.other):
        return scalar(row == pair.chosen, torch.bool)
    if isinstance(row, _Choice) and {row.chosen, row.other} == {pair.chosen, pair.other}:
        return row.holds() if row.chosen == pair.chosen else ops.invert(row.holds())
    return None


def _choice(condition: Node, a: _Row, b: _Row) -> _Row:
    if a == b:
        return a
    for holds, inner, other in ((condition, a, b), (ops.invert(condition), b, a)):
        if isinstance(inner, _Choice) and inner.chosen == other and not inner.inner:
            inner = _Choice(ops.invert(inner.condition), None, inner.other, other, inner.depth)
        if isinstance(inner, _Choice) and inner.other == other:
            return _Choice(holds, inner, inner.chosen, other, inner.depth)
    for pair in (x for x in (a, b) if isinstance(x, _Choice)):
        if (first := _takes_chosen(a, pair)) and (second := _takes_chosen(b, pair)):
            return _Choice(ops.where(condition, first, second), None, pair.chosen, pair.other, pair.depth)
    return _Choice(condition, None, a, b, 1 + max(_depth(a), _depth(b)))


def _tables_of(node: Node) -> Sequence[Node]:
    """The inputs whose whole rows make up this node's. None of them, for any other node."""
    if not node.rank or node.dims[0] > _MOST_ROWS:
        return ()
    if node.op is prims.WHERE:
        condition, *sides = node.inputs
        is_by_row = condition.is_constant and condition.shape == (node.dims[0], *[1] * (node.rank - 1))
        return sides if (is_by_row or not condition.shape) and all(x.shape == node.shape for x in sides) else ()
    is_repeated = node.op in (prims.PAD, prims.EXPAND) and node.inputs[0].rank == node.rank
    if is_repeated and node.inputs[0].shape[1:] == node.shape[1:]:
        return node.inputs[:1]
    is_cut = node.op in (prims.CONCAT, prims.SLICE) and node.attrs["axis"] == 0
    return node.inputs if is_cut and all(x.dims[0] <= _MOST_ROWS for x in node.inputs) else ()


def _place_read(node: Node) -> int | None:
    """Of the one row that it takes."""
    if node.op is prims.SLICE and node.attrs["axis"] == 0 and node.dims[0] == 1:
        return int(node.attrs["start"])
    is_pick = node.op is prims.GATHER and node.attrs["axis"] == 0 and node.inputs[1].is_constant
    return int(node.inputs[1].value) if is_pick and not node.inputs[1].shape else None


def _chains(roots: Sequence[Node]) -> Iterator[list[Node]]:
    """Each has the steps that lead to one tensor, which is last. Nothing else reads more than a row of the others."""
    used_by, are_results = users(roots), set(roots)
    last: dict[Node, Node] = {}
    chains: dict[Node, list[Node]] = {}
    for node in reversed(used_by):
        if _tables_of(node) and _place_read(node) is None:
            readers = [x for x in used_by[node] if _place_read(x) is None]
            ends = {last.get(x) if node in _tables_of(x) else None for x in readers}
            last[node] = (ends.pop() if len(ends) == 1 and node not in are_results else None) or node
            chains.setdefault(last[node], []).append(node)
    for steps in chains.values():
        writes = sum(x.op is prims.CONCAT or (x.op is prims.WHERE and x.inputs[0].is_constant) for x in steps)
        if writes >= _FEWEST_WRITES and any(x.op is prims.WHERE for x in steps):
            yield steps[::-1]


@graph_pass(requires=Stage.STATIC)
def write_rows_once(program: Program, context: Context) -> Program:
    chains = list(_chains(program.roots))
    if not chains:
        return program
    steps, ends = set(itertools.chain(*chains)), {chain[-1] for chain in chains}
    new, rows = dict[Node, Node](), dict[Node, list[_Row]]()

    def rows_in(x: Node) -> list[_Row]:
        return rows[x] if x in rows else [_Source(new[x], place) for place in range(x.dims[0])]

    for node in order(program.roots):
        with at(node.line):
            new[node] = rebuilt(node, new)
            if node in steps:
                own = _rows_of(node, [new[x] for x in node.inputs], list(map(rows_in, _tables_of(node))))
                if max(map(_depth, own)) <= _DEEPEST_CHOICE:  # else its turns all write to the same rows
                    new[node] = _joined(own) if node in ends else new[node]
                    rows[node] = own
            elif (place := _place_read(node)) is not None and node.inputs[0] in rows:
                new[node] = ops.reshape(_joined([rows[node.inputs[0]][place]]), node.shape)
    return program.mapped(new)


def _rows_of(node: Node, inputs: Sequence[Node], tables: Sequence[list[_Row]]) -> list[_Row]:
    if node.op is prims.WHERE and inputs[0].shape:
        return [
            a if is_first else b for is_first, a, b in zip(inputs[0].value.flatten().tolist(), *tables, strict=True)
        ]
    if node.op is prims.WHERE:
        return [_choice(inputs[0], a, b) for a, b in zip(*tables, strict=True)]
    if node.op is prims.PAD:
        fill, before = [_Source(ops.expand(inputs[1], (1, *node.shape[1:])), 0)], node.attrs["before"][0]
        return [*fill * before, *tables[0], *fill * (node.dims[0] - before - len(tables[0]))]
    if node.op is prims.SLICE:
        return tables[0][node.attrs["start"] :: node.attrs["step"]][: node.dims[0]]
    return tables[0] * node.dims[0] if node.op is prims.EXPAND else list(itertools.chain(*tables))


def _sides(row: _Row, usual: Node | None) -> tuple[Node, _Row, _Row]:
    """With the rows of the `usual` table last, so that all new ones stand side by side."""
    if isinstance(row, _Source):
        return scalar(True, torch.bool), row, _Source(usual, min(row.place, usual.dims[0] - 1)) if usual else row
    if isinstance(row.chosen, _Source) and row.chosen.table is usual:
        return ops.invert(row.holds()), row.other, row.chosen
    return row.holds(), row.chosen, row.other


def _joined(rows: Sequence[_Row]) -> Node:
    sources = [row for row in rows if isinstance(row, _Source)]
    if len(sources) < len(rows):
        tables = Counter(
            x.table
            for row in rows
            if isinstance(row, _Choice)
            for x in (row.chosen, row.other)
            if isinstance(x, _Source)
        )
        usual = max(tables, key=tables.__getitem__, default=None)
        conditions, chosen, others = zip(*(_sides(row, usual) for row in rows), strict=True)
        first = _joined(chosen)
        return ops.where(ops.along(ops.stack(conditions, 0), 0, first.rank), first, _joined(others))
    if len(set(sources)) == 1:
        table, place = sources[0]
        return ops.expand(ops.narrow(table, 0, place, 1), ops.replaced(table.shape, 0, len(sources)))
    runs = itertools.groupby(enumerate(sources), lambda each: (each[1].table, each[1].place - each[0]))
    pieces = [(table, [source.place for _, source in run]) for (table, _), run in runs]
    return ops.concat([ops.narrow(table, 0, places[0], len(places)) for table, places in pieces], 0)
