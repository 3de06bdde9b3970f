"""Support vector machines, in libsvm's layout."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from stillgraph._base.manifest import Array
from stillgraph._onnx.domains import ML
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ml.scores import best_label, both_classes, rows_of, table, transformed
from stillgraph.exporters.lowering import linear, pointwise
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_LEAST_CHANCE, _SETTLED = 1e-7, 0.005
_SWEEPS = 8  # of libsvm's 100, in coupling the pairs' probabilities. Most rows take 2 to 4


def _kernel(x: Node, vectors: Sequence[float], kind: str, parameters: Sequence[float]) -> Node:
    """Of each row with each support vector."""
    (gamma, shift, degree), support = parameters or (0, 0, 0), np.reshape(vectors, (-1, x.extents[1]))
    if kind == "RBF":  # by differences, since products would cancel
        gaps = ops.sub(ops.unsqueeze(x, 2), table(support.T))
        return ops.pointwise(prims.EXP, ops.mul(ops.reduce(ops.mul(gaps, gaps), "sum", [1]), -gamma))
    products = linear.product(x, table(support.T))
    if kind == "LINEAR":
        return products
    moved = ops.add(ops.mul(products, gamma), shift)
    return ops.pointwise(prims.TANH, moved) if kind == "SIGMOID" else ops.pointwise(prims.POW, moved, degree)


@writes_out(ML, "SVMRegressor", post_transform="NONE")
def regressor(
    step: Operation,
    x: Node,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
) -> Node:
    rows = _kernel(rows_of(x), support_vectors, kernel_type, kernel_params) if n_supports else rows_of(x)
    scores = ops.add(linear.product(rows, table(np.reshape(coefficients, (-1, 1)))), rho[0])
    return ops.where(ops.lt(0, scores), ops.full((), 1, scores.dtype), -1) if one_class else scores


@writes_out(ML, "SVMClassifier")
def classifier(
    step: Operation,
    x: Node,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float],
    vectors_per_class: Sequence[int],
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> list[Node]:
    """Each pair of classes has a score, and a vote."""
    count, owners = len(classlabels_ints), np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)
    if count == 2 and post_transform != "NONE":
        raise not_followed(step, f"two classes and the transform {post_transform}")
    pairs, given = list(itertools.combinations(range(count), 2)), np.reshape(coefficients, (count - 1, -1))
    weights = np.stack(
        [given[second - 1] * (owners == first) + given[first] * (owners == second) for first, second in pairs]
    )
    kernels = _kernel(rows_of(x), support_vectors, kernel_type, kernel_params)
    scores = ops.add(linear.product(kernels, table(weights.T)), table(rho))
    firsts, seconds = (np.eye(count)[list(side)] for side in zip(*pairs, strict=True))
    wins = ops.cast(ops.lt(0, scores), torch.float32)
    label = best_label(ops.add(linear.product(wins, table(firsts - seconds)), table(seconds.sum(0))), classlabels_ints)
    if not step.wants(1):
        return [label]
    if prob_a:
        chances = ops.pointwise(prims.SIGMOID, ops.sub(ops.mul(scores, table(np.negative(prob_a))), table(prob_b)))
        scores = _coupled(pointwise.clamp(chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE), firsts, seconds)
    return [label, transformed(both_classes(scores, False) if scores.shape[1] == 1 else scores, post_transform)]


def _coupled(chances: Node, firsts: Array, seconds: Array) -> Node:
    """The probability of each class, from that of the first of each pair (Wu, Lin and Weng, 2004, method 2).

    It minimises `p Q p` by coordinates, and stops where libsvm does, since that is far from converged.
    """
    count, against = firsts.shape[1], ops.sub(1, chances)
    terms = ops.concat([ops.mul(against, against), ops.mul(chances, chances), ops.mul(chances, against)], 1)
    across = np.einsum("pi,pj->pij", firsts, seconds)
    places = [*(np.einsum("pi,pj->pij", x, x) for x in (firsts, seconds)), -across - across.transpose(0, 2, 1)]
    flat = linear.product(terms, table(np.concatenate(places).reshape(-1, count * count)))
    matrix = ops.reshape(flat, (chances.shape[0], count, count))

    def gradient(p: Node) -> Node:
        """`Q p`, less `p Q p`."""
        pulled = ops.reduce(ops.mul(matrix, ops.unsqueeze(p, 1)), "sum", [2])
        return ops.sub(pulled, ops.reduce(ops.mul(p, pulled), "sum", [1], keep=True))

    def goes_on(p: Node) -> Node:
        return ops.any_of(ops.le(_SETTLED / count, ops.pointwise(prims.ABS, gradient(p))), [1], keep=True)

    p = ops.full((chances.shape[0], count), 1 / count, chances.dtype)
    for _ in range(_SWEEPS):
        moved = p
        for at in range(count):
            stride = ops.div(ops.narrow(gradient(moved), 1, at, 1), ops.narrow(flat, 1, at * (count + 1), 1))
            moved = ops.div(ops.sub(moved, ops.mul(stride, table(np.eye(count)[at]))), ops.sub(1, stride))
        p = ops.where(goes_on(p), moved, p)
    require(ops.invert(ops.any_of(goes_on(p))), f"these probabilities take over {_SWEEPS} sweeps to settle", "range")
    return p
