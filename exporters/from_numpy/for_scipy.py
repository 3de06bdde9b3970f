"""Hooks for the few functions of SciPy that stand in many pipelines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, blank, cast
from stillgraph.exporters.from_numpy.libraries import on_data
from stillgraph.exporters.from_numpy.rules.reductions import amax, sum_
from stillgraph.exporters.from_numpy.rules.registry import only
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.rewrites.ir import ops

Function = Callable[..., Any]


@on_data("scipy.optimize.linear_sum_assignment")
def linear_sum_assignment(original: Function, cost_matrix: Any, maximize: bool = False) -> tuple[Array, Array]:
    """SciPy's own steps, so that it makes the same choice among ties. Their number has a capacity."""
    costs: torch.Tensor = as_array(cost_matrix, np.float64).tensor
    if costs.dim() != 2:
        raise ValueError("expected a matrix")
    costs = -costs if maximize else costs
    require_all(costs > -torch.inf, "the cost matrix holds NaN, or an infinite gain")
    columns, pairs = on_nodes(ops.assignment, costs), torch.sym_min(*costs.shape)
    require_all((columns >= 0).sum() == pairs, "the cost matrix is infeasible")
    rows = (columns < 0).int().argsort(stable=True)[:pairs]
    return Array(rows), Array(columns[rows])


@on_data("scipy.special.expit")
def expit(original: Function, x: Any, /) -> Array:
    """The logistic function."""
    array = as_array(x)
    return Array(1 / (1 + (-cast(array, np.asarray(original(blank(array))).dtype).tensor).exp()))


@on_data("scipy.special.softmax")
def softmax(original: Function, x: Any, axis: Any = None) -> Any:
    """Along the axes, or over all entries."""
    array = as_array(x)
    powers = np.exp(np.subtract(array, amax(array, axis, keepdims=True)))
    return powers / sum_(as_array(powers), axis, keepdims=True)


def _cosine(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    lengths = (a * a).sum(1).sqrt()[:, None] * (b * b).sum(1).sqrt()
    return 1 - (a @ b.T / lengths).clamp(-1, 1)


def _squares(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a[:, None] - b).square().sum(2)


_METRICS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "euclidean": lambda a, b: _squares(a, b).sqrt(),
    "sqeuclidean": _squares,
    "cityblock": lambda a, b: (a[:, None] - b).abs().sum(2),
    "cosine": _cosine,
}


@on_data("scipy.spatial.distance.cdist")
def cdist(original: Function, XA: Any, XB: Any, metric: Any = "euclidean") -> Array:
    """The metrics `euclidean`, `sqeuclidean`, `cityblock` and `cosine`."""
    only(metric=(metric, *_METRICS))
    a, b = (as_array(points, np.float64).tensor for points in (XA, XB))
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError("XA and XB must be matrices")
    require_all(a.shape[1] == b.shape[1], "XA and XB must have the same number of columns")
    return Array(_METRICS[metric](a, b))
