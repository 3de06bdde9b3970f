"""Finds the line at which the items of a batch affect each other, in a graph that computes on two of them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from stillgraph._base.lines import SourceLine
from stillgraph.rewrites.batching.owners import (
    COUNTS,
    DATA,
    FIRST,
    MIXED,
    OFFSET,
    PLACE,
    SECOND,
    Known,
    Operands,
    Owners,
    are_mixed,
    are_shared,
    as_counts,
    bits_of,
    compact,
    owners_of,
)
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, compute, order
from stillgraph.rewrites.ir.primitives.record import Trait

_Values = dict[Node, torch.Tensor | None]
_MOVES = (prims.CONCAT, prims.PAD, prims.SCATTER, prims.WHERE, prims.BRANCH)


class Ownership(Evaluator):
    """Runs the graph on one batch, and finds the owners of each node's entries."""

    def __init__(self, values: Mapping[Node, torch.Tensor], owners: Mapping[Node, Owners], fills_lists: bool) -> None:
        """With `fills_lists`, a threshold that nothing passes lets half of its entries pass, so that their ways show.

        Without, a sort puts the later of two ties first, so that a sort of all items shows on two equal ones.
        """
        super().__init__(list(values), list(values.values()))
        self.owners, self._fills_lists = dict(owners), fills_lists
        self.shared_decisions: dict[Node, bool] = {}  # branches that the batch takes as one, with the side
        self._origins: dict[Node, SourceLine] = {}
        self._shapes = {node: tuple(value.shape) for node, value in values.items()}
        self._steering: dict[Node, torch.Tensor] = dict(values)  # the values that say where entries go
        self._sizes: set[Node] = set()
        self._coins = torch.Generator().manual_seed(0)
        self._tagged = Memo().remembering(self._tags)

    def __call__(self, *nodes: Node) -> list[torch.Tensor | None]:
        self._sizes = {size for node in order(nodes) for size in node.needs[len(node.inputs) :]}
        return super().__call__(*nodes)

    def fault(self, output: Node) -> SourceLine | None:
        """The line from which an output is not each item's own."""
        owners = self.owners[output]
        if _is_tainted(owners):
            return self._origins.get(output, output.line)
        is_first, is_second = ((owners | owners >> 2) & DATA == item for item in (FIRST, SECOND))
        if any((np.logical_or.accumulate(is_second, axis) & is_first).any() for axis in range(owners.ndim)):
            sorts = (x for x in order([output]) if x.op is prims.TOPK and are_shared(bits_of(self.owners[x])))
            return next(sorts, output).line
        return None

    def _step(self, node: Node, values: _Values) -> torch.Tensor | None:
        value = self._value(node, values)
        if value is None:  # eager would raise here, so this is a side that the batch does not take
            is_mixed = any(are_mixed(self.owners[need]).any() for need in node.needs)
            owners = np.full((1,) * node.rank, MIXED if is_mixed or self._reads_all_items(node) else 0, np.uint8)
        else:
            self._shapes[node] = tuple(value.shape)
            if not node.is_float:
                self._steering[node] = value
            is_branch = node.op is prims.BRANCH
            owners = (
                self._of_branch(node)
                if is_branch
                else owners_of(Operands(node, Known(self.owners, self._shapes, self._steering)))
            )
        self.owners[node] = owners = np.asarray(as_counts(owners)) if node in self._sizes else owners
        if _is_tainted(owners):
            causes = [need for need in node.needs if need in self._origins]
            worst = max(causes, key=lambda need: are_mixed(self.owners[need]).any(), default=None)
            # An integer that rests on all items' counts may be a harmless index, so the fault lies where it is used.
            is_inherited = worst and (
                worst.is_float or are_mixed(self.owners[worst]).any() or not are_mixed(owners).any()
            )
            self._origins[node] = self._origins[worst] if worst and is_inherited else node.line
        return value

    def _value(self, node: Node, values: _Values) -> torch.Tensor | None:
        value = super()._step(node, values)
        if value is None or not value.numel():
            return value
        is_threshold = node.op in (prims.LT, prims.LE) and node.inputs[0].is_float and value.numel() > 1
        if self._fills_lists and is_threshold and any(bits_of(self.owners[x]) & DATA for x in node.inputs):
            return value if value.any() else torch.rand(value.shape, generator=self._coins) < 0.5
        if not self._fills_lists and node.op is prims.TOPK and len(node.inputs) == 1:
            keys, axis = values[node.inputs[0]], node.attrs["axis"]
            assert keys is not None
            return compute(node, value.shape, [keys.flip(axis)]).neg().add(keys.shape[axis] - 1)
        return value

    def _reads_all_items(self, node: Node) -> bool:
        axes = node.attrs.get("axes", [node.attrs.get("axis")]) if node.has(Trait.REDUCING) else []
        lengths = (node.inputs[0].shape[axis] for axis in axes if axis is not None)
        return node.is_float and any(bits_of(self.owners[n]) & PLACE for n in lengths if isinstance(n, Node))

    def _of_branch(self, node: Node) -> Owners:
        condition, *sides = node.inputs
        bits, side = bits_of(self.owners[condition]), bool(self._steering[condition])
        taken, other = sides if side else sides[::-1]
        if are_shared(bits):
            self.shared_decisions[node], bits = side, 0
        is_alike = self._shapes.get(other) == self._shapes[taken] and (taken.shape == other.shape or not bits)
        mixed = np.uint8(MIXED if are_mixed(self.owners[other]).any() else 0)
        found = self.owners[taken] | (self.owners[other] if is_alike else mixed)
        if not node.rank and not node.is_float and bits_of(found) & COUNTS and not bits_of(found) & DATA:
            return np.asarray(found | as_counts(np.uint8(bits)))  # a size
        if not bits & (DATA | COUNTS) or not (are_shared(bits | bits_of(found)) or node.rank):
            return compact(np.asarray(found | np.uint8(bits & ~PLACE)))
        return compact(found | self._where_sides_differ(taken, other, bits, is_alike))

    def _where_sides_differ(self, taken: Node, other: Node, bits: int, is_alike: bool) -> Owners:
        """One item's branch may change its part of a tensor that holds all items, as `out[i] = ...` does."""
        everywhere = np.full((1,) * taken.rank, bits, np.uint8)
        is_its_own = not are_shared(bits | bits_of(self.owners[taken])) and self.owners[taken].all()
        if is_its_own or other not in self._shapes:
            return everywhere
        ours, theirs = self._tagged(taken).numpy(), self._tagged(other).numpy()
        if is_alike:
            return np.asarray(everywhere * (ours != theirs))
        dropped = np.broadcast_to(self.owners[other], theirs.shape)[~np.isin(theirs, ours)]
        return np.asarray(everywhere * ~np.isin(ours, theirs) | MIXED * are_shared(dropped | bits).any(), np.uint8)

    def _tags(self, node: Node) -> torch.Tensor:
        """A number for each entry, which stays with it for as long as it is only moved."""
        shape = self._shapes[node]
        if node.op is prims.BRANCH:
            return self._tagged(node.inputs[1 if self._steering[node.inputs[0]] else 2])
        is_moved = node.has(Trait.MOVING) or (node.op in _MOVES and node.attrs.get("kind", "set") == "set")
        if not is_moved or (node.op is prims.WHERE and bits_of(self.owners[node.inputs[0]]) & DATA):
            return (torch.arange(int(np.prod(shape))) + (node.serial << 32)).reshape(shape)
        steering = 0 if node.op is prims.WHERE else node.op.index_input
        given = [self._steering[x] if at == steering else self._tagged(x) for at, x in enumerate(node.inputs)]
        assert node.op.kernel
        return node.op.kernel(list(shape), *given, **node.attrs)


def _is_tainted(owners: Owners) -> bool:
    return bool((are_shared(owners) | (owners & OFFSET > 0)).any())
