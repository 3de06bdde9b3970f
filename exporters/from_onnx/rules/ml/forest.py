"""Walks all trees of a forest at once, one level after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stillgraph._base.manifest import Array
from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.rules.ml.scores import table
from stillgraph.exporters.lowering.common import is_nan
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)  # as `TreeEnsemble` numbers them
_OPPOSITE = np.array([GT, GTE, LT, LEQ, EQ, NEQ, MEMBER, LEAF])
_MOST_GROWTH, _SMALL_FOREST = 4, 1 << 18  # a forest is filled up to whole trees if it stays within either


@dataclass(frozen=True)
class Forest:
    """Each array but `roots` has an entry for each node."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Sequence[Sequence[float]] = ()  # of each node that tests for them

    def levels(self) -> Iterator[Array]:
        """The nodes at each depth."""
        nodes = self.roots
        for _ in range(len(self.modes) + 1):
            if not len(nodes):
                return
            yield nodes
            forks = nodes[self.modes[nodes] != LEAF]
            nodes = np.unique(np.concatenate([self.if_true[forks], self.if_false[forks]]))
        raise Unsupported("The nodes of this forest form a cycle.")


@dataclass(frozen=True)
class _Tests:
    """Each node goes on to `children[node, int(threshold < columns[:, column])]`. A leaf stays where it is."""

    columns: Node
    column: Array
    threshold: Array
    children: Array


def _tests(forest: Forest, x: Node) -> _Tests:
    """A comparison with NaN is false, so a node that sends NaN the other way makes the opposite test."""
    width, kind = x.extents[1], np.dtype(str(x.dtype).removeprefix("torch."))
    is_leaf, given = forest.modes == LEAF, forest.thresholds.astype(kind)
    is_swapped = forest.missing_is_true & (forest.modes <= GT)
    modes = np.where(is_swapped, _OPPOSITE[forest.modes], forest.modes)
    if (forest.features[~is_leaf] >= width).any():
        raise IndexError(f"it reads feature {forest.features.max()}, and the rows have {width}")
    is_negated, is_inclusive = modes <= LT, (modes == LEQ) | (modes == GTE)
    column, threshold = forest.features + width * is_negated, np.where(is_negated, -given, given)
    with np.errstate(all="ignore"):
        threshold = np.where(is_inclusive, np.nextafter(threshold, kind.type(-np.inf)), threshold)
    has_no_neighbour = is_inclusive & ((np.abs(given) <= np.finfo(kind).tiny) | np.isinf(given))
    is_apart = has_no_neighbour | ((modes > GT) & ~is_leaf)
    answers, places = _answers(forest, x, modes, given, np.flatnonzero(is_apart))
    column[is_apart], threshold[is_apart] = 2 * width + places, 0.5
    column[is_leaf], threshold[is_leaf] = 0, np.finfo(kind).max
    children = np.stack([forest.if_false, forest.if_true], 1)
    children[is_swapped] = children[is_swapped, ::-1]
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    return _Tests(ops.concat([x, ops.pointwise(prims.NEG, x), *answers], 1), column, threshold, children)


def _answers(forest: Forest, x: Node, modes: Array, given: Array, nodes: Array) -> tuple[list[Node], Array]:
    """Columns of 0 and 1 for the tests that are no plain comparison, and the column of each node."""
    sets = dict(zip(np.flatnonzero(forest.modes == MEMBER), map(tuple, forest.members), strict=True))
    asked = [
        (modes[at], forest.features[at], sets.get(at, (given[at],)), modes[at] > GT and forest.missing_is_true[at])
        for at in nodes
    ]
    distinct, answers = sorted(set(asked)), []
    for mode in sorted({test[0] for test in distinct}):
        _, features, values, takes_nan = zip(*(test for test in distinct if test[0] == mode), strict=True)
        longest = max(map(len, values))
        known = table([[*own, *[np.nan] * (longest - len(own))] for own in values], x.dtype)
        read = ops.gather(x, table(features, torch.int64), 1)
        pair = (known, ops.unsqueeze(read, 2))[:: -1 if mode == LEQ else 1]
        holds = ops.any_of((ops.le if mode <= GT else ops.eq)(*pair), [2])
        holds = ops.invert(holds) if mode == NEQ else holds
        answers.append(ops.cast(ops.either(holds, ops.both(is_nan(read), table(takes_nan, torch.bool))), x.dtype))
    places = {test: place for place, test in enumerate(distinct)}
    return answers, np.array([places[test] for test in asked], np.int64)


def looked_up(values: Array, places: Node, dtype: torch.dtype) -> Node:
    """onnxruntime's `GatherElements` takes an eighth of the time of its `Gather` for single entries."""
    in_one_row = ops.unsqueeze(ops.flatten(places), 0)
    return ops.reshape(ops.gather_elements(table(values[None], dtype), in_one_row, 1), places.shape)


def leaves_of(forest: Forest, x: Node) -> tuple[Node, Array]:
    """For each row and tree, a place in the array that is returned, which holds nodes."""
    tests, depth, trees = _tests(forest, x), len(list(forest.levels())) - 1, len(forest.roots)
    is_filled = trees * 2**depth <= max(_MOST_GROWTH * len(forest.modes), _SMALL_FOREST)
    nodes = forest.roots if is_filled else np.concatenate([forest.roots, tests.children.ravel()])
    places = ops.expand(table(np.arange(trees), torch.int32), (x.shape[0], trees))
    for level in range(depth):
        if level:
            column = looked_up(tests.column[nodes], places, torch.int32)
            threshold = looked_up(tests.threshold[nodes], places, x.dtype)
        else:
            column = ops.expand(table(tests.column[forest.roots], torch.int32), places.shape)
            threshold = table(tests.threshold[forest.roots], x.dtype)
        second = ops.cast(ops.lt(threshold, ops.gather_elements(tests.columns, column, 1)), torch.int32)
        if is_filled:
            places, nodes = ops.add(ops.add(places, places), second), tests.children[nodes].ravel()
        else:
            places = ops.add(looked_up(trees + 2 * nodes, places, torch.int32), second)
    return places, nodes
