"""Runs a graph in torch, at the sizes that a sample really has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn import functional as F

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, compute, order

_KEPT_ELEMENTS = 1 << 17  # larger values are freed after use, and made again if need be
_LISTS = (prims.TOPK, prims.NONZERO, prims.WIDEN)
_ERRORS = (RuntimeError, IndexError, ValueError)


class Evaluator:
    """Values of nodes on one sample. A node that eager could not have computed there has none."""

    def __init__(
        self,
        inputs: Sequence[Node],
        sample: Sequence[torch.Tensor],
        pads: bool = False,
        later_inputs: Mapping[Node, torch.Tensor] | None = None,
    ) -> None:
        """With `pads`, a list that is shorter than its slots is filled up, as passes before the padding expect."""
        self._pads, self._later_inputs = pads, {} if later_inputs is None else later_inputs
        self._given = {node: tensor.detach().cpu() for node, tensor in zip(inputs, sample, strict=True)}
        self._known: dict[Node, torch.Tensor | None] = {**self._given}

    def assuming(self, node: Node, value: torch.Tensor) -> Evaluator:
        """Another evaluator, in which `node` has that value."""
        return Evaluator([*self._given, node], [*self._given.values(), value], self._pads, self._later_inputs)

    def __call__(self, *nodes: Node) -> list[torch.Tensor | None]:
        wanted = set(nodes)
        found = {node: value for node, value in self._walk(nodes) if node in wanted}
        return [found[node] if node in found else self._known[node] for node in nodes]

    def each(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, torch.Tensor | None]]:
        """One at a time, so that large values need not be there at once."""
        wanted = dict.fromkeys(nodes)
        yield from [(node, self._known[node]) for node in wanted if node in self._known]
        yield from ((node, value) for node, value in self._walk(nodes) if node in wanted)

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

    def _step(self, node: Node, values: dict[Node, torch.Tensor | None]) -> torch.Tensor | None:
        if node.is_constant:
            return node.value
        if node.op is prims.INPUT:
            return self._later_inputs[node]
        if node.op is prims.BRANCH:
            condition, a, b = (values[x] for x in node.inputs)
            return None if condition is None else a if condition else b
        given = [value for need in node.needs if (value := values[need]) is not None]
        if len(given) < len(node.needs):
            return None
        extents = iter(given[len(node.inputs) :])
        shape = [size if isinstance(size, int) else int(next(extents)) for size in node.shape]
        try:
            with torch.no_grad():
                result = compute(node, shape, given[: len(node.inputs)])
        except _ERRORS:
            return None
        if node.op in _LISTS and list(result.shape) != shape:
            missing = [n for size, own in zip(shape[::-1], result.shape[::-1], strict=True) for n in (0, size - own)]
            return F.pad(result, missing) if self._pads else None
        return result
