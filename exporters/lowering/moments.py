"""The mean and the variance as torch's kernels find them: the mean of equal entries is that entry."""

from __future__ import annotations

from collections.abc import Sequence

from stillgraph.exporters.lowering.common import is_nan, widened
from stillgraph.exporters.lowering.extremes import require_no_infinity
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_GENEROUSLY = 1 + 2.0**-16  # more than the squares' rounding, so that equal entries have a variance of exactly 0


class Moments:
    """A norm magnifies the last bit of the mean 300 times, so a second sum finds the `rest` that the first has lost.

    Each statistic keeps the axes that were reduced.
    """

    def __init__(self, x: Node, axes: Sequence[int]) -> None:
        x = ops.cast(x, widened(x.dtype))
        self._estimate = ops.reduce(x, "mean", axes, keep=True)
        self.deviations = ops.sub(x, self._estimate)
        self.rest = ops.reduce(self.deviations, "mean", axes, keep=True)
        self.mean = ops.add(self._estimate, self.rest)
        self._entries = ops.cast(sizes.node(sizes.product(x.shape[axis] for axis in axes)), x.dtype)
        self._squares = ops.reduce(ops.mul(self.deviations, self.deviations), "mean", axes, keep=True)
        excess = ops.mul(ops.mul(self.rest, self.rest), _GENEROUSLY)
        self._variance = ops.pointwise(prims.RELU, ops.sub(self._squares, excess))

    def variance(self, correction: Node | None = None) -> Node:
        if correction is None:
            return self._variance
        return ops.mul(self._variance, ops.div(self._entries, ops.maximum(ops.sub(self._entries, correction), 0)))

    def factor(self, eps: float) -> Node:
        """What gives the deviations the variance 1."""
        return ops.pointwise(prims.RECIPROCAL, ops.pointwise(prims.SQRT, ops.add(self._variance, eps)))

    def overflows(self) -> Node:
        """Infinite where a sum is."""
        return ops.where(is_nan(self._squares), self._estimate, self._squares)


def checked_moments(x: Node, axes: Sequence[int]) -> Moments:
    """torch has some of these sums in float64, where they do not overflow."""
    found = Moments(x, axes)
    require_no_infinity(found.overflows(), "a mean or a variance")
    return found
