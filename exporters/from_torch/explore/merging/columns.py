"""Items of one form, as many as the data decides, held in nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stillgraph._base import scoped
from stillgraph.exporters.from_torch.explore.merging import forms
from stillgraph.exporters.from_torch.explore.merging.copies import copied
from stillgraph.exporters.from_torch.explore.merging.forms import Form, NumberForm, TensorForm
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.symbolic import DTYPES
from stillgraph.exporters.lowering.common import as_extent
from stillgraph.exporters.lowering.shapes import slice_
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir.graph import Node, Size, as_size


class Columns:
    """A node for each number and tensor of the form. Ragged tensors lie end to end, and their lengths follow."""

    def __init__(self, form: Form) -> None:
        self.form, self.length = form, sizes.node(0)
        self.nodes: list[Node] = []
        for leaf in forms.leaves(form):
            if isinstance(leaf, NumberForm):
                self.nodes.append(ops.full([0], 0, DTYPES[numbers.NUMPY_KINDS.get(leaf.kind, leaf.kind)]))
                continue
            self.nodes.append(ops.full([0, *(size for size in leaf.sizes if size is not None)], 0, leaf.dtype))
            if leaf.is_ragged:
                self.nodes.append(ops.full([0], 0, torch.int64))

    def with_items(self, items: Sequence[Any]) -> Columns:
        new = Columns(self.form)
        rows = [list(self._row(item)) for item in items]
        new.nodes = [ops.concat(pieces, 0) for pieces in zip(self.nodes, *rows, strict=True)]
        new.length = sizes.node(sizes.add(self.length, len(items)))
        return new

    def sliced(self, start: Size | None, stop: Size | None) -> Columns:
        """Not for ragged tensors."""
        new = Columns(self.form)
        new.nodes = [slice_(column, 0, start, stop, 1) for column in self.nodes]
        new.length = sizes.node(slice_(ops.iota(as_size(self.length)), 0, start, stop, 1).shape[0])
        return new

    def _row(self, item: Any) -> Iterator[Node]:
        for leaf, value in zip(forms.leaves(self.form), forms.leaf_values(item, self.form), strict=True):
            node = numbers.node_of(value) or scoped.get(RealTensors).node(forms.tensor_of(value))
            if isinstance(leaf, TensorForm) and leaf.is_ragged:
                yield from (node, ops.reshape(sizes.node(node.shape[0]), [1]))
            else:
                yield ops.unsqueeze(node, 0)

    def item(self, index: Size) -> Any:
        return forms.built(self.form, self._leaves_at(index))

    def _leaves_at(self, index: Size) -> Iterator[Any]:
        nodes = iter(self.nodes)
        for leaf in forms.leaves(self.form):
            column = next(nodes)
            if isinstance(leaf, NumberForm):
                yield numbers.of_kind(numbers.number_of(ops.pick(column, 0, index)), leaf.kind)
                continue
            value = _piece(column, next(nodes), index) if leaf.is_ragged else ops.pick(column, 0, index)
            copy = copied(value, leaf.device, "unknown" if value.rank else None, is_read_only=True)
            yield copy if leaf.array_dtype is None else scoped.get(NumPy).array_over(copy, leaf.array_dtype)


def _piece(joined: Node, lengths: Node, index: Size) -> Node:
    length, end = (ops.pick(x, 0, index) for x in (lengths, ops.cumsum(lengths, 0)))
    return ops.narrow(joined, 0, ops.sub(end, length), as_extent(length))
