"""Ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stillgraph._base.manifest import Array
from stillgraph._onnx.domains import ML
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ml import scores as scoring
from stillgraph.exporters.from_onnx.rules.ml.forest import LEAF, MEMBER, Forest, leaves_of, looked_up
from stillgraph.exporters.from_onnx.rules.ml.scores import rows_of, table, transformed
from stillgraph.exporters.lowering import linear
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node

_MODES = {f"BRANCH_{name}": number for number, name in enumerate("LEQ LT GTE GT EQ NEQ".split())} | {"LEAF": LEAF}
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


@dataclass(frozen=True)
class _Votes:
    """What the leaves add to the targets, as [nodes, targets]."""

    weights: Array
    is_given: Array

    @classmethod
    def of(cls, forest: Forest, count: int, nodes: Array, targets: Array, weights: Array) -> _Votes:
        votes = cls(np.zeros((len(forest.modes), count)), np.zeros((len(forest.modes), count), bool))
        np.add.at(votes.weights, (nodes, targets), weights)
        votes.is_given[nodes, targets] = True
        return votes


def _numbers(given: dict[str, Any], name: str, dtype: Any = np.float64) -> Array:
    """Doubles are stored as a tensor."""
    stored = given.get(f"{name}_as_tensor", given.get(name, ()))
    return np.array(stored.numpy() if hasattr(stored, "numpy") else stored, dtype).ravel()


def _listed(given: dict[str, Any], prefix: str, count: int) -> tuple[Forest, _Votes]:
    """Here a node goes by the numbers of its tree and of itself, and the first of each tree is its root."""
    trees, own = _numbers(given, "nodes_treeids", np.int64), _numbers(given, "nodes_nodeids", np.int64)
    keys = trees << 32 | own
    order = np.argsort(keys)

    def places(of_trees: Array, name: str) -> Array:
        wanted = of_trees << 32 | _numbers(given, name, np.int64)
        return np.asarray(order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)])

    forest = Forest(
        np.sort(np.unique(trees, return_index=True)[1]),
        np.array([_MODES[name] for name in given["nodes_modes"]]),
        _numbers(given, "nodes_featureids", np.int64),
        _numbers(given, "nodes_values"),
        places(trees, "nodes_truenodeids"),
        places(trees, "nodes_falsenodeids"),
        np.resize(_numbers(given, "nodes_missing_value_tracks_true", bool), len(trees)),
    )
    leaves = places(_numbers(given, f"{prefix}_treeids", np.int64), f"{prefix}_nodeids")
    targets, weights = _numbers(given, f"{prefix}_ids", np.int64), _numbers(given, f"{prefix}_weights")
    return forest, _Votes.of(forest, count, leaves, targets, weights)


def _trees_of(forest: Forest) -> Array:
    owners = np.zeros(len(forest.modes), np.int64)
    owners[forest.roots] = np.arange(len(forest.roots))
    for nodes in forest.levels():
        forks = nodes[forest.modes[nodes] != LEAF]
        owners[forest.if_true[forks]] = owners[forest.if_false[forks]] = owners[forks]
    return owners


def _by_tree(forest: Forest, is_so: Array) -> Array:
    """For each tree and target, whether that holds of any of its leaves."""
    found, is_leaf = np.zeros((len(forest.roots), is_so.shape[1]), bool), forest.modes == LEAF
    np.logical_or.at(found, _trees_of(forest)[is_leaf], is_so[is_leaf])
    return found


def _aggregated(step: Operation, x: Node, forest: Forest, votes: _Votes, how: str = "SUM") -> Node:
    rows = rows_of(x, torch.float64 if x.dtype == torch.float64 else torch.float32)
    (places, nodes), served = leaves_of(forest, rows), _by_tree(forest, votes.is_given)
    if how in ("MIN", "MAX") and _by_tree(forest, ~votes.is_given).any():
        raise not_followed(step, f"the aggregate {how} and leaves that leave targets out")
    kind, weights = how.lower().replace("average", "sum"), votes.weights[nodes]
    if served.shape[1] == 1:
        total = ops.reduce(looked_up(weights[:, 0], places, rows.dtype), kind, [1], keep=True)
    elif served.sum(1).max() == 1 and np.isfinite(weights).all():  # as boosting has one tree for each class
        total = linear.product(looked_up(weights.sum(1), places, rows.dtype), table(served, rows.dtype))
    else:
        total = ops.reduce(ops.gather(table(weights, rows.dtype), places, 0), kind, [1])
    return ops.div(total, len(forest.roots)) if how == "AVERAGE" else total


def _shifted(total: Node, base: Array) -> Node:
    return ops.add(total, table(base, total.dtype)) if len(base) == total.shape[1] else total


def _of_targets(scores: Node, transform: str) -> Node:
    """Of one target, the kernel gives the raw score."""
    return scores if scores.shape[1] == 1 and transform != "PROBIT" else transformed(scores, transform)


@writes_out(ML, "TreeEnsembleRegressor")
def regressor(
    step: Operation,
    x: Node,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **given: Any,
) -> Node:
    (forest, votes), base = _listed(given, "target", n_targets), _numbers(given, "base_values")
    if len(base) == n_targets > 1 and aggregate_function == "SUM":  # a target without a vote gets no base either
        base = np.where(votes.is_given.any(0), base, 0)
        if base[_by_tree(forest, ~votes.is_given).all(0)].any():
            raise not_followed(step, "targets that may get no score")
    total = _shifted(_aggregated(step, x, forest, votes, aggregate_function), base)
    return ops.cast(_of_targets(total, post_transform), torch.float32)


@writes_out(ML, "TreeEnsembleClassifier")
def classifier(
    step: Operation, x: Node, *, classlabels_int64s: Sequence[int], post_transform: str = "NONE", **given: Any
) -> list[Node]:
    (forest, votes), base = _listed(given, "class", len(classlabels_int64s)), _numbers(given, "base_values")
    if len(classlabels_int64s) == 2:
        if votes.is_given[:, 1].any() or len(base) > 1:
            raise not_followed(step, "two classes and a score for each")
        score = _shifted(_aggregated(step, x, forest, _Votes(votes.weights[:, :1], votes.is_given[:, :1])), base)
        is_probability = bool((_numbers(given, "class_weights") >= 0).all())
        label = scoring.label_at(ops.squeeze(ops.lt(0.5 * is_probability, score), 1), classlabels_int64s)
        scores = scoring.both_classes(score, is_probability and post_transform != "LOGISTIC")
        is_raw = post_transform not in ("LOGISTIC", "PROBIT")
        return [label, ops.cast(scores if is_raw else transformed(scores, post_transform), torch.float32)]
    is_always_scored = (~_by_tree(forest, ~votes.is_given)).any(0).all()
    is_positive = (votes.weights >= 0).all() and votes.weights[forest.modes == LEAF].any(1).all()
    if len(base) not in (0, len(classlabels_int64s)) or not (len(base) or is_always_scored or is_positive):
        raise not_followed(step, "classes that may get no score")
    scores = _shifted(_aggregated(step, x, forest, votes), base)
    return [
        scoring.best_label(scores, classlabels_int64s),
        ops.cast(transformed(scores, post_transform), torch.float32),
    ]


@writes_out(ML, "TreeEnsemble")
def ensemble(
    step: Operation, x: Node, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **given: Any
) -> Node:
    """Here leaves are numbered apart, and NaN ends each set of members."""
    modes, weights = _numbers(given, "nodes_modes", np.int64), _numbers(given, "leaf_weights")
    forks, count = len(modes), len(modes) + len(weights)

    def extended(values: Array) -> Array:
        return np.pad(values, (0, count - len(values)))

    members = _numbers(given, "membership_values")
    sets = [part[:-1] for part in np.split(members, np.flatnonzero(np.isnan(members)) + 1)]
    if_true, if_false = (
        extended(_numbers(given, f"nodes_{side}nodeids", int) + forks * _numbers(given, f"nodes_{side}leafs", int))
        for side in ("true", "false")
    )
    forest = Forest(
        _numbers(given, "tree_roots", np.int64),
        np.concatenate([modes, np.full(len(weights), LEAF)]),
        extended(_numbers(given, "nodes_featureids", np.int64)),
        extended(_numbers(given, "nodes_splits")),
        if_true,
        if_false,
        extended(_numbers(given, "nodes_missing_value_tracks_true", bool)),
        [own.tolist() for own in sets[: (modes == MEMBER).sum()]],
    )
    votes = _Votes.of(forest, n_targets, np.arange(forks, count), _numbers(given, "leaf_targetids", int), weights)
    total = _aggregated(step, x, forest, votes, _AGGREGATES[aggregate_function])
    return ops.cast(_of_targets(total, scoring.TRANSFORMS[post_transform]), x.dtype)
