"""Keeps a filter as a mask until positions matter.

Before: `kept = x[mask]; best = kept.topk(k).indices; y[mask][best]`
After:  `best = topk(x, k, among=mask); y[best]`

A filter that only feeds a top-k, a sort or NMS is then never compacted, and needs no capacity.
The link between both forms is `filtered_index(mask, p)`: where source position `p` stands in the filtered list.
"""

from __future__ import annotations

import math

from stillgraph.rewrites.analysis.rows import takes_listed_rows
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, make, remake
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.passes import Context, graph_pass
from stillgraph.rewrites.planning.limits import CHEAP_SLOTS

_WIDE_ELEMENTS = 1 << 22  # work on rows that a filter drops is worth it up to this size
_MOST_LINKS = 6  # gathers that are made anew to take rows of rows; `x = x[x]` in a loop would double them each turn


@graph_pass(requires=Stage.WITHOUT_NMS)
def fuse_filters(program: Program, context: Context) -> Program:
    return program.transformed(_Fusion().replace)


def _is_ragged(node: Node) -> bool:
    """Lists laid end to end, each short enough to be given all the slots that it can fill."""
    if node.op is not prims.CONCAT or node.attrs["axis"] != 0 or isinstance(node.shape[0], int):
        return False
    return all(sizes.high(piece.shape[0]) <= CHEAP_SLOTS for piece in node.inputs)


def _real_rows(pieces: tuple[Node, ...]) -> Node:
    lengths = [piece.shape[0] for piece in pieces]
    return ops.concat([ops.lt(ops.iota(sizes.high(n)), sizes.node(n)) for n in lengths], 0)


class _Fusion:
    def __init__(self) -> None:
        self._ragged: dict[Size, Node] = {}
        memo = Memo()
        self._take, self._at = memo.remembering(self._taken), memo.remembering(self._find_rows)
        self._links = memo.remembering(self._count_links)

    def replace(self, node: Node) -> Node:
        if takes_listed_rows(node):
            return self._take(*node.inputs)
        if _is_ragged(node):
            self._ragged.setdefault(node.shape[0], _real_rows(node.inputs))
        if node.op in (prims.COUNT, prims.NONZERO, prims.FILTERED_INDEX) and (nested := self._unnested(node.inputs[0])):
            outer, both = nested
            if node.op is prims.FILTERED_INDEX:
                return ops.filtered_index(both, ops.gather(ops.nonzero(outer), node.inputs[1], 0))
            direct = remake(node, [both], node.shape)
            return direct if node.op is prims.COUNT else ops.filtered_index(outer, direct)
        if node.op is prims.TOPK and node.rank == len(node.inputs) == 1 and node.inputs[0].is_float:
            mask = self._mask_behind(node.inputs[0].shape[0])
            source = mask and self._at(node.inputs[0], mask, ops.iota(mask.shape[0]))
            if mask and source:
                return ops.filtered_index(mask, remake(node, [source, mask], node.shape))
        return node

    def _mask_behind(self, length: Size) -> Node | None:
        if isinstance(length, Node) and length.op is prims.COUNT:
            return length.inputs[0]
        return self._ragged.get(length)

    def _unnested(self, mask: Node) -> tuple[Node, Node] | None:
        """For a filter of a filtered list: the first filter, and both as one mask over the first list."""
        outer = self._mask_behind(mask.shape[0])
        inner = outer and self._at(mask, outer, ops.iota(outer.shape[0]))
        return (outer, ops.both(outer, inner)) if outer and inner else None

    def _taken(self, x: Node, index: Node) -> Node:
        if index.op is prims.FILTERED_INDEX and (direct := self._at(x, *index.inputs)):
            return direct
        if x.op is prims.FILTERED_INDEX:
            return ops.filtered_index(x.inputs[0], self._take(x.inputs[1], index))
        if 0 < self._links(x) <= _MOST_LINKS and sizes.high(index.shape[0]) <= sizes.high(x.shape[0]):
            return self._take(x.inputs[0], self._take(x.inputs[1], index))
        return ops.gather(x, index, 0)

    def _count_links(self, x: Node) -> int:
        return min(1 + sum(map(self._links, x.inputs)), _MOST_LINKS + 1) if takes_listed_rows(x) else 0

    def _find_rows(self, x: Node, mask: Node, places: Node) -> Node | None:
        """The rows of a filtered `x` that came from `places`, if they can be had without compacting."""
        rows = sizes.high(places.shape[0])
        gets_all_slots = x.op is prims.ROI_ALIGN and rows <= CHEAP_SLOTS  # also when compacted
        if rows * math.prod(map(sizes.high, x.shape[1:])) > max(_WIDE_ELEMENTS, 4 * rows) and not gets_all_slots:
            return None
        if x.op is prims.NONZERO:
            return places if x.inputs[0] is mask and x.shape[0] == ops.count(mask) else None
        if x.op is prims.FILTERED_INDEX:
            inner = self._at(x.inputs[1], mask, places)
            return inner and ops.filtered_index(x.inputs[0], inner)
        if takes_listed_rows(x):
            index = self._at(x.inputs[1], mask, places)
            return index and self._take(x.inputs[0], index)
        if _is_ragged(x) and _real_rows(x.inputs) is mask:
            shapes = [ops.replaced(piece.shape, 0, sizes.high(piece.shape[0])) for piece in x.inputs]
            slots = [make(prims.WIDEN, [p], shape, p.dtype) for p, shape in zip(x.inputs, shapes, strict=True)]
            return ops.gather(ops.concat(slots, 0), places, 0)
        carriers = x.row_inputs
        if carriers is None:
            return None
        inputs = list(x.inputs)
        for place in carriers:
            found = self._at(inputs[place], mask, places)
            if found is None:
                return None
            inputs[place] = found
        return remake(x, inputs, ops.replaced(x.shape, 0, places.shape[0]))
