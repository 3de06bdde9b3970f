"""Runs a graph in torch, at the sizes that a sample really has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from stillgraph.rewrites._graph import Node, compute, order

_KEPT_ELEMENTS = 1 << 17  # larger values are freed after use, and made again if need be
_ERRORS = (RuntimeError, IndexError, ValueError)


class Evaluator:
    """Values of nodes on one sample. A node that eager could not have computed there has none."""

    def __init__(self, inputs: Sequence[Node], sample: Sequence[torch.Tensor]) -> None:
        self._known: dict[Node, torch.Tensor | None] = {
            node: tensor.detach().cpu() for node, tensor in zip(inputs, sample, strict=True)
        }

    def __call__(self, *nodes: Node) -> list[torch.Tensor | None]:
        wanted = set(nodes)
        found = {node: value for node, value in self._walk(nodes) if node in wanted}
        return [found[node] if node in found else self._known[node] for node in nodes]

    def _walk(self, roots: Sequence[Node]) -> Iterator[tuple[Node, torch.Tensor | None]]:
        """Every value that has to be computed for `roots`, in order."""
        todo = order(roots, self._known)
        uses = Counter(need for node in todo for need in node.needs)
        values = dict(self._known)
        for node in todo:
            value = values[node] = self._step(node, values)
            if value is None or node.is_constant or value.numel() <= _KEPT_ELEMENTS:
                self._known[node] = value
            for need in node.needs:
                uses[need] -= 1
                if not uses[need]:
                    del values[need]
            yield node, value

    @staticmethod
    def _step(node: Node, values: dict[Node, torch.Tensor | None]) -> torch.Tensor | None:
        if node.is_constant:
            return node.value
        if node.op == "select":
            condition, a, b = (values[x] for x in node.inputs)
            return None if condition is None else a if condition else b
        given = [value for need in node.needs if (value := values[need]) is not None]
        if len(given) < len(node.needs):
            return None
        extents = iter(given[len(node.inputs) :])
        shape = [size if isinstance(size, int) else int(next(extents)) for size in node.shape]
        try:
            with torch.no_grad():
                return compute(node, shape, given[: len(node.inputs)])
        except _ERRORS:
            return None
