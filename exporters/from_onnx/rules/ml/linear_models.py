"""Linear classifiers and regressors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillgraph._onnx.domains import ML
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.rules.ml.scores import best_label, rows_of, table, transformed
from stillgraph.exporters.lowering import linear
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node


def _scores(x: Node, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Node:
    scores = linear.product(rows_of(x), table(np.reshape(coefficients, (count, -1)).T))
    return ops.add(scores, table(intercepts)) if len(intercepts) == count else scores


@writes_out(ML, "LinearRegressor")
def regressor(
    step: Operation,
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Node:
    if targets == 1 and post_transform != "NONE":
        raise not_followed(step, f"one target and the transform {post_transform}")
    return transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@writes_out(ML, "LinearClassifier")
def classifier(
    step: Operation,
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    classlabels_ints: Sequence[int],
    multi_class: int = 0,  # the kernel does not read it
    post_transform: str = "NONE",
) -> list[Node]:
    if not 1 < len(intercepts) == len(classlabels_ints):
        raise not_followed(step, "fewer scores than classes")
    scores = _scores(x, coefficients, intercepts, len(intercepts))
    return [best_label(scores, classlabels_ints), transformed(scores, post_transform)]
