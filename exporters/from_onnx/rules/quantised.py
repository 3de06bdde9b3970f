"""ONNX's operators on quantised tensors. Weights stay in their levels."""

from __future__ import annotations

from typing import Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_onnx.reading import fallback
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import DTYPES, ONNX_TYPES, Value
from stillgraph.exporters.lowering import linear, pointwise
from stillgraph.exporters.lowering.common import Decline
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node, make, scalar

_LEVELS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


def _is_plain(step: Operation) -> bool:
    return all(x.is_static for x in step.inputs if isinstance(x, Node)) and not step.reader.is_batched


def _grid(step: Operation) -> tuple[Node, Node | None]:
    """The scale and the zero, ready to broadcast."""
    if step.attr("block_size") or step.attr("precision") or step[1].dtype != torch.float32:
        raise Decline
    scale, zero = (
        x and (ops.reshape(x, ()) if x.dims in ((), (1,)) else ops.along(x, step.axis(default=1), step[0].rank))
        for x in (step[1], step.optional(2))
    )
    assert scale is not None
    return scale, zero


def _is_fixed_grid(scale: Node, zero: Node | None) -> bool:
    return scale.is_constant and (zero is None or zero.bounds[0] == zero.bounds[1])


def _levels(x: Node, scale: Node, zero: Node | None, dtype: torch.dtype) -> Node:
    level = ops.add(ops.pointwise(prims.ROUND, ops.div(x, scale)), ops.cast(zero, x.dtype) if zero else 0)
    return ops.cast(pointwise.clamp(level, torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype)


@reads("QuantizeLinear")
def quantize(step: Operation) -> Node:
    x, (scale, zero) = step[0], _grid(step)
    dtype = zero.dtype if zero else DTYPES.get(step.attr("output_dtype") or ONNX_TYPES[torch.uint8])
    if dtype is None or dtype not in _LEVELS or x.dtype != torch.float32:
        raise Decline
    if _is_fixed_grid(scale, zero) and not scale.shape:
        ends = {"lowest": torch.iinfo(dtype).min, "highest": torch.iinfo(dtype).max}
        return make(prims.QUANTIZE, [x, scale], x.shape, dtype, zero=zero.bounds[0] if zero else 0, **ends)
    return _levels(x, scale, zero, dtype)


@reads("DequantizeLinear")
def dequantize(step: Operation) -> Node:
    levels, (scale, zero) = step[0], _grid(step)
    if step.attr("output_dtype"):
        raise Decline
    if _is_fixed_grid(scale, zero):
        return make(prims.DEQUANTIZE, [levels, scale], levels.shape, scale.dtype, zero=zero.bounds[0] if zero else 0)
    if levels.is_constant and scale.is_constant and zero and zero.is_constant:
        raise Decline
    return ops.mul(_centred(levels, zero, scale.dtype), scale)


@reads("DynamicQuantizeLinear")
def quantize_to_own_range(step: Operation) -> list[Value] | None:
    """That range always holds 0, so padding with zeros changes nothing."""
    x = step[0]
    if not step.reader.is_batched:
        return fallback.verbatim(step, x.rank, fills_padding=True)
    low, high = (ops.reduce(x, kind, range(x.rank)) for kind in ("min", "max"))
    low, high = ops.minimum(low, 0), ops.maximum(high, 0)
    scale = ops.where(ops.eq(low, high), 1, ops.div(ops.sub(high, low), 255))
    zero = _levels(ops.sub(0, low), scale, None, torch.uint8)
    return [_levels(x, scale, zero, torch.uint8), scale, zero]


@reads("MatMulInteger")
def integer_product(step: Operation) -> list[Value] | Node | None:
    a, b, a_zero, b_zero = step[0], step[1], step.optional(2), step.optional(3)
    if _is_plain(step) or (a_zero and a_zero.shape not in ((), (1,))):
        raise Decline
    if not (b.is_constant and b.rank == 2 <= a.rank and isinstance(a.shape[-1], int)):
        return linear.product(_centred(a, a_zero), _centred(b, b_zero))
    if not (step.reader.is_batched and a_zero and not a_zero.is_constant):
        return fallback.verbatim(step, a.rank - 1)
    sums = ops.reduce(_centred(b, b_zero), "sum", [0])  # each item has a zero of its own, and the operator takes one
    return ops.sub(step.standard("MatMulInteger", a, b, None, b_zero), ops.mul(ops.cast(a_zero, torch.int32), sums))


def _centred(levels: Node, zero: Node | None, dtype: torch.dtype = torch.int32) -> Node:
    return ops.sub(ops.cast(levels, dtype), ops.cast(zero, dtype) if zero else 0)


def _settings(step: Operation) -> dict[str, Any]:
    return {name: x.value for name, x in step.attributes.items()}


def _has_fixed_rows(step: Operation) -> bool:
    """Then the operator can stay."""
    is_shared = not step.reader.is_batched or all(x.is_constant for x in step.inputs[1:] if isinstance(x, Node))
    return is_shared and all(isinstance(size, int) for size in step[0].shape[1:])


@reads("ConvInteger")
def integer_conv(step: Operation) -> Node:
    """In floats, which hold its sums exactly up to 2^24, and beyond that as well as a cast would."""
    x, weight, weight_zero = step[0], step[1], step.optional(3)
    if _has_fixed_rows(step) or not weight.is_constant:
        raise Decline
    ones = ops.full(weight_zero.shape if weight_zero else (), 1, torch.float32)
    weights = step.standard("DequantizeLinear", weight, ones, weight_zero, axis=0)
    casts = [node.attributes["to"].value if node.op_type == "Cast" else 0 for node, _ in step.node.outputs[0].uses()]
    if step.node.outputs[0].is_graph_output() or set(casts) - {ONNX_TYPES[torch.float32]}:
        zero = weight_zero.value.reshape(-1, 1) if weight_zero else 0
        if (weight.value.flatten(1).long() - zero).abs().sum(1).max() * 255 > EXACT_IN_FLOAT:
            raise Unsupported("On sizes that vary, the sums of this ConvInteger would be rounded to float32.")
    sums = step.standard("Conv", _centred(x, step.scalar(2), torch.float32), weights, **_settings(step))
    return ops.cast(sums, torch.int32)


@reads("QLinearConv")
def quantised_conv(step: Operation) -> Node:
    if _has_fixed_rows(step):
        raise Decline
    x, weight = (step.standard("DequantizeLinear", *step.inputs[at : at + 3], axis=0) for at in (0, 3))
    bias = step.optional(8) and step.standard("DequantizeLinear", step[8], ops.mul(step[1], step[4]), axis=0)
    return step.standard("QuantizeLinear", step.standard("Conv", x, weight, bias, **_settings(step)), step[6], step[7])


@reads("QLinearMatMul")
def quantised_product(step: Operation) -> Node:
    if _is_plain(step):
        raise Decline
    sums = ops.cast(step.standard("MatMulInteger", step[0], step[3], step[2], step[5]), torch.float32)
    return requantised(step, sums, ops.mul(step[1], step[4]), step[6], step[7])


def requantised(step: Operation, sums: Node, unit: Node, scale: Node, zero: Node) -> Node:
    """Integer kernels multiply once, by the ratio of the two scales."""
    return step.standard("QuantizeLinear", ops.mul(sums, ops.div(unit, scale)), scalar(1, torch.float32), zero)
