"""The grids of 8 or 16 bits on which tensors are stored."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from stillgraph._base.targets import Int8Form
from stillgraph.rewrites.ir import bounds, ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant, make, order, scalar, transform
from stillgraph.rewrites.ir.primitives.record import Primitive
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.legalize.precision.measuring import Span

_LEAST_SCALE = 2.0**-40
_HEADROOM_IN_16_BITS = 2  # one bit, for inputs that reach further than the samples
_LARGEST_BIAS = 2**30
_OFF_THE_GRID = 1e-3  # of a step; more than float32's rounding explains
_FIRST_LOOK = 64  # weights of a channel


@dataclass(frozen=True)
class Grid:
    """Of an activation."""

    scale: float
    zero: int
    dtype: torch.dtype

    @classmethod
    def covering(cls, span: Span, is_symmetric: bool, bits: int = 8) -> Grid:
        if is_symmetric:
            return cls(max(span.magnitude / 127, _LEAST_SCALE), 0, torch.int8)
        room = 1 if bits == 8 else _HEADROOM_IN_16_BITS
        scale = max(room * (span.high - span.low) / (2**bits - 1), _LEAST_SCALE)
        return cls(scale, round(-room * span.low / scale), torch.uint8 if bits == 8 else torch.uint16)

    def fits(self, form: Int8Form) -> bool:
        is_centred = self.zero == 0 and self.dtype == torch.int8
        return 8 * self.dtype.itemsize == form.activation_bits and (is_centred or not form.is_symmetric)

    def through(self, x: Node) -> Node:
        scale = scalar(self.scale, torch.float32)
        if x.op is prims.DEQUANTIZE and (x.inputs[1], x.attrs["zero"]) == (scale, self.zero):
            return x
        lowest, highest = bounds.of_dtype(self.dtype)
        levels = make(prims.QUANTIZE, [x, scale], x.shape, self.dtype, zero=self.zero, lowest=lowest, highest=highest)
        return dequantized(levels, scale, self.zero)


def dequantized(levels: Node, scale: Node, zero: int = 0) -> Node:
    return make(prims.DEQUANTIZE, [levels, scale], levels.shape, torch.float32, zero=zero)


def bias_on_grid(bias: Node, scales: torch.Tensor) -> Node:
    """A bias that int32 cannot hold there stays a float."""
    levels = (bias.value.double() / scales).round()
    if not bool((levels.abs() < _LARGEST_BIAS).all()):
        return bias
    return dequantized(constant(levels.to(torch.int32)), constant(scales))


def with_room_for(bias: Tensor, levels: Node, scales: Tensor) -> tuple[Node, Tensor]:
    """Coarser weights for the channels whose bias, in steps of the input, int32 would not hold. They hardly count."""
    wider = torch.maximum(scales, (bias.abs() / (_LARGEST_BIAS / 2)).view_as(scales))
    return constant((levels.value * (scales / wider)).round().to(torch.int8)), wider


def weights_by_channel(weights: Tensor, axis: int, top: int) -> tuple[Node, Tensor]:
    """Levels up to `top`, and scales that broadcast with them. Weights that lie on a grid already keep it."""
    rows = weights.movedim(axis, 0).flatten(1)
    largest = rows.abs().amax(1)
    largest = torch.where(largest > 0, largest, 1.0)
    steps = _own_steps(rows / largest[:, None])
    scales = (largest / (top if steps is None else steps)).clamp(min=_LEAST_SCALE)
    scales = scales.view(-1, *[1] * (weights.dim() - axis - 1))
    return constant((weights / scales).round().clamp(-128, 127).to(torch.int8)), scales


def _own_steps(rows: Tensor) -> Tensor | None:
    """For rows whose largest magnitude is 1: the most steps up to that on which each lies, if all do."""

    def fit(values: Tensor, steps: Tensor) -> Tensor:
        levels = values * steps
        return (((levels - levels.round()).abs() <= _OFF_THE_GRID) & (levels < 127.5)).all(-1)

    counts = torch.arange(1.0, 129)
    if not bool(fit(rows[:1, None, :_FIRST_LOOK], counts[:, None]).any()):
        return None
    steps = torch.zeros(len(rows))
    for count in counts:
        steps = torch.where(fit(rows, count), count, steps)
    return steps if bool((steps > 0).all()) else None


@dataclass(frozen=True)
class OwnQuantiser:
    """A fake quantiser that the model was trained with: `(clip(round(x / s) + z) - z) * s`."""

    x: Node
    steps: Node  # x / s
    grid: Grid
    levels: tuple[float, float]

    @classmethod
    def ending_at(cls, node: Node) -> OwnQuantiser | None:
        shifted, scale = _with_number(node, prims.MUL, 1.0)
        clipped, zero = _with_number(shifted, prims.SUB, 0.0)
        if shifted is node or clipped.op is not prims.CLIP or node.dtype != torch.float32:
            return None
        rounded, shift = _with_number(clipped.inputs[0], prims.ADD, 0.0)
        if rounded.op is not prims.ROUND or shift != zero or zero % 1 or scale <= 0:
            return None
        x, inverse = _with_number(rounded.inputs[0], prims.MUL, 1.0)
        low, high = clipped.attrs["low"], clipped.attrs["high"]
        dtype = torch.uint8 if low >= 0 else torch.int8
        least, most = bounds.of_dtype(dtype)
        if abs(inverse * scale - 1) > 1e-6 or not least <= low <= zero <= high <= most or low % 1 or high % 1:
            return None
        return cls(x, rounded.inputs[0], Grid(scale, int(zero), dtype), (low, high))

    def through(self, x: Node) -> Node:
        if self.levels != bounds.of_dtype(self.grid.dtype):
            low, high = ((level - self.grid.zero) * self.grid.scale for level in self.levels)
            x = ops.pointwise(prims.CLIP, x, low=low, high=high)
        return self.grid.through(x)


def without_checks_of_quantisers(program: Program) -> Program:
    """A fake quantiser checks that what it rounds fits int64. `QuantizeLinear` saturates, and needs no such check."""
    nodes = order(program.roots)
    steps = {found.steps for node in nodes if (found := OwnQuantiser.ending_at(node))}
    sizes = (node for node in nodes if node.op is prims.ABS and node.inputs[0] in steps)
    return program.mapped(transform(program.roots, given={x: ops.full(x.shape, 0.0, x.dtype) for x in sizes}))


def _with_number(node: Node, op: Primitive, neutral: float) -> tuple[Node, float]:
    if node.op is op and node.inputs[1].is_constant and node.inputs[1].value.numel() == 1:
        return node.inputs[0], float(node.inputs[1].value)
    return node, neutral
