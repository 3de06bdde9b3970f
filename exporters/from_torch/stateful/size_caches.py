"""Shows that a cache whose key is a varying size is no state, as in `if self.shape != x.shape: self.grid = ...`.

A later call finds what a first call with other, unknown sizes would have left. Once a path has found the key equal, the
cached values become those for this call's sizes. If the graph then holds no trace of the unknown sizes, and each path
leaves what a first call leaves, all calls compute the same.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node, order, transform
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.ports import Axis

_MOST_SIZES_TRIED = 4096


class SizeCaches:
    """The cached values of one capture that depend only on the sizes of the inputs."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = {axis: Axis(f"earlier {axis.name}", axis.capacity) for axis in axes}
        self._counts = {axis.count.node for axis in self._axes}
        self.earlier_counts = {axis.count.node for axis in self._axes.values()}
        self.pending: set[Node] = set()  # what a later call finds. A join must leave it as it is, or no key matches
        self._waiting: list[tuple[Node, Callable[[], None]]] = []  # of this run
        self._is_settled = functools.cache(self._follows_from)

    def is_of_sizes(self, node: Node) -> bool:
        """Whether it depends on the sizes of the inputs, and on nothing else."""
        return bool(self._axes) and bool(sources := _sources(node)) and sources <= self._counts

    def earlier(self, node: Node) -> Node:
        return transform([node], given={now.size: before.size for now, before in self._axes.items()})[node]

    def begin_run(self) -> None:
        self._waiting = []

    def watch(self, node: Node, refresh: Callable[[], None]) -> None:
        """`refresh` is called whenever the path shows that `earlier(node)` equals `node`."""
        self._waiting.append((node, refresh))
        self.pending.add(self.earlier(node))

    def note_facts(self, facts: Mapping[Node, bool]) -> None:
        if not self._waiting:
            return
        pairs = (fact.inputs for fact, holds in facts.items() if holds and fact.op is prims.EQ)
        sides = (side for a, b in pairs for side in ((a, b), (b, a)))
        keys = frozenset(now for now, before in sides if self.is_of_sizes(now) and self.earlier(now) is before)
        for node, refresh in self._waiting:
            if keys and self._is_settled(node, keys):
                refresh()

    def _follows_from(self, node: Node, keys: frozenset[Node]) -> bool:
        """Whether sizes that give equal keys give an equal value."""
        known = set(keys)
        for key in keys:
            atoms = [factors for factors in sizes.terms_of(key) if factors]
            known |= {atoms[0][0]} if len(atoms) == 1 and len(atoms[0]) == 1 else set()
        for axis in self._axes:
            known |= self._settled_along(axis, node, keys) if _sources(node, known) & {axis.count.node} else set()
        return not _sources(node, known)

    def _settled_along(self, axis: Axis, node: Node, keys: Collection[Node]) -> set[Node]:
        """The integers in `node` that the keys settle, as a feature map's size does those of the smaller ones."""
        count = axis.count.node
        own = [key for key in keys if _sources(key) == {count}]
        numbers = [x for x in order([node]) if not x.rank and not x.is_float and _sources(x) == {count}]
        if not own or axis.capacity > _MOST_SIZES_TRIED:
            return set()
        seen, settled = dict[tuple[int | None, ...], list[int | None]](), set(numbers)
        for size in range(axis.capacity + 1):
            values = [x if x is None else int(x) for x in Evaluator([count], [torch.tensor([size])])(*own, *numbers)]
            first = seen.setdefault(tuple(values[: len(own)]), values[len(own) :])
            settled -= {x for x, a, b in zip(numbers, first, values[len(own) :], strict=True) if a != b}
        return settled

    def without_earlier_sizes(self, program: Program, phase: Node) -> Program | None:
        """None if an output rests on them. A check that only a miss makes is made on each call."""
        of_state = {*self.earlier_counts, phase}

        def on_any_side(failed: Node) -> Node:
            if failed.op is prims.BRANCH and of_state & (sources := _sources(failed.inputs[0])):
                is_of_cache = sources <= of_state | self._counts
                return ops.either(*map(widened, failed.inputs[1:])) if is_of_cache else failed
            if failed.op is prims.BRANCH:
                return ops.branch(failed.inputs[0], *map(widened, failed.inputs[1:]))
            return ops.either(*map(widened, failed.inputs)) if failed.op is prims.OR else failed

        widened: Callable[[Node], Node] = Memo().remembering(on_any_side)
        if self.earlier_counts.isdisjoint(order(program.roots)):
            return program
        program = dataclasses.replace(program, failures={why: widened(x) for why, x in program.failures.items()})
        return program if self.earlier_counts.isdisjoint(order(program.roots)) else None


def _sources(node: Node, known: Collection[Node] = ()) -> set[Node]:
    return {x for x in order([node], known) if x.op in (prims.INPUT, prims.NOISE)}
