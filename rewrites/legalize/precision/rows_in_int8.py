"""A product of rows with a matrix of weights in int8, in the one form for which onnxruntime has an integer kernel.

Before: `x @ w + bias`, on [batch, tokens, width].
After:  `dq(q((rows - centres) / spreads)) @ dq(w8) + dq(bias32)`, on a matrix.

In a transformer a few channels are far larger than the rest, and would take all 256 levels. So they are moved and
scaled, and the weights undo that. The bias also takes back what rounding the weights does to the mean row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node, constant
from stillgraph.rewrites.legalize.precision import grids
from stillgraph.rewrites.legalize.precision.grids import Grid
from stillgraph.rewrites.legalize.precision.measuring import Channels, Span

_WORTHWHILE = 2  # times as fine a grid, for two more steps on each entry
_FEWEST_ROWS = 64  # to tell one channel from another


@dataclass(frozen=True)
class Evening:
    """What is taken off each channel, what it is then divided by, and the grid of the result."""

    centres: Tensor
    spreads: Tensor
    grid: Grid

    @classmethod
    def of(cls, channels: Channels, plain: Grid) -> Evening | None:
        """None where the `plain` grid is nearly as fine."""
        reach = (channels.high - channels.low) / 2
        if channels.rows < _FEWEST_ROWS or not reach.median() > 0:
            return None
        spreads = (reach / reach.median()).clamp(min=1).sqrt()  # the weights take the other half of the difference
        largest = float((reach / spreads).max())
        grid = Grid.covering(Span(-largest, largest), is_symmetric=False)
        return cls(channels.low + reach, spreads, grid) if _WORTHWHILE * grid.scale <= plain.scale else None


def product_in_int8(
    x: Node, weights: Tensor, bias: Tensor | float, grid: Grid, channels: Channels, may_even: bool, top: int
) -> Node:
    rows = ops.reshape(x, (math.prod(x.dims[:-1]), x.dims[-1]))
    mean, mean_result = channels.mean, channels.mean @ weights + bias
    if evening := Evening.of(channels, grid) if may_even else None:
        rows = ops.mul(ops.sub(rows, constant(evening.centres)), constant(1 / evening.spreads))
        mean, weights, grid = (
            (mean - evening.centres) / evening.spreads,
            weights * evening.spreads[:, None],
            evening.grid,
        )
    levels, scales = grids.weights_by_channel(weights, 1, top)
    product = ops.matmul(grid.through(rows), grids.dequantized(levels, constant(scales)))
    shift = grids.bias_on_grid(constant(mean_result - mean @ (levels.value * scales)), scales * grid.scale)
    return ops.reshape(ops.add(product, shift), (*x.dims[:-1], weights.shape[1]))
