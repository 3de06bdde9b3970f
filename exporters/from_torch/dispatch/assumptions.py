"""Answers the questions that depend on one number outside the data: the size of a batch, or the time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from stillgraph._base.refusals import Refused
from stillgraph._python.origins import current_line
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, order

_LARGER_BATCHES = (*range(4, 66), *(size + more for size in (1 << bits for bits in range(7, 16)) for more in (0, 1)))


class FunctionsOf:
    """The nodes that depend on one node, and on no other input. Those in `fixed` count as constants."""

    def __init__(self, source: Node, fixed: Mapping[Node, float] = {}) -> None:
        self._source, self._reads = source, {source: frozenset([source])} | dict.fromkeys(fixed, frozenset[Node]())
        self._fixed = {node: torch.tensor(value, dtype=node.dtype) for node, value in fixed.items()}

    def __contains__(self, node: Node) -> bool:
        for part in order([node], self._reads):
            is_input = part.op in (prims.INPUT, prims.NOISE)
            read = frozenset[Node]().union(*(self._reads[need] for need in part.needs))
            self._reads[part] = frozenset([part]) if is_input else frozenset(sorted(read, key=id)[:2])
        return self._reads[node] == {self._source}

    def values(self, node: Node, settings: Iterable[float]) -> list[float | None]:
        given = (torch.tensor(setting, dtype=self._source.dtype) for setting in settings)
        found = (
            Evaluator([self._source, *self._fixed], [setting, *self._fixed.values()])(node)[0] for setting in given
        )
        return [None if value is None else value.item() for value in found]


class TwoItems:
    """The capture of a batch takes the path of two items, and keeps the size open in the graph."""

    def __init__(self, size: Node) -> None:
        self.size, self._functions = size, FunctionsOf(size)
        self._answers: dict[Node, int | None] = {}
        self.is_counted = False  # the model has learnt that there are exactly two

    def value_of(self, node: Node) -> int | None:
        """A loop over the items sets three apart from two. What first shows in a larger batch is refused."""
        if node not in self._answers:
            self._answers[node] = self._answer(node) if node in self._functions else None
        return self._answers[node]

    def _answer(self, node: Node) -> int | None:
        two, three = self._functions.values(node, (2, 3))
        self.is_counted |= two != three
        if two == three and node.dtype == torch.bool:
            answers = zip(_LARGER_BATCHES, self._functions.values(node, _LARGER_BATCHES), strict=True)
            if size := next((size for size, answer in answers if answer != two), None):
                raise Refused(
                    f"The model takes another path for a batch of {size} items than for a smaller one.",
                    "Leave out dynamic_batch, or drop this test of the batch's size.",
                    current_line(),
                )
        return None if two is None else int(two)
