"""Operators on tensors with fixed grids. Each becomes its standard operator between `DequantizeLinear` and
`QuantizeLinear`, which runtimes fuse again."""

from __future__ import annotations

from typing import Any

import torch

from stillgraph._base.options import OPSET_WITH_4_AND_16_BITS
from stillgraph._onnx.domains import ONNXRUNTIME
from stillgraph.exporters.from_onnx.reading.extensions import writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.from_onnx.rules.ort.fused import plus
from stillgraph.exporters.from_onnx.rules.quantised import requantised
from stillgraph.exporters.lowering import shapes
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node, scalar


@writes_out(ONNXRUNTIME, "QuantizeLinear DequantizeLinear")
def as_standardised(step: Operation, *inputs: Value, axis: int = 1) -> Node:
    return step.standard(step.op, *inputs, opset=OPSET_WITH_4_AND_16_BITS, axis=axis)


def _values(step: Operation, inputs: tuple[Node, ...]) -> list[Node]:
    """Each tensor stands before its scale and its zero."""
    return [step.standard("DequantizeLinear", *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]


def _levels(step: Operation, x: Node, like: Node, scale: Node, zero: Node | None = None) -> Node:
    return step.standard("QuantizeLinear", x, scale, zero or scalar(0, like.dtype))


def _plain(step: Operation) -> str:
    return step.op.removeprefix("QLinear")


@writes_out(ONNXRUNTIME, "QLinearAdd QLinearMul")
def combined(step: Operation, *inputs: Node) -> Node:
    return _levels(step, step.standard(_plain(step), *_values(step, inputs[:6])), inputs[0], *inputs[6:])


@writes_out(ONNXRUNTIME, "QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool")
def applied(step: Operation, *inputs: Node, channels_last: int = 0, **attributes: Any) -> Node:
    (x,) = _values(step, inputs[:3])
    result = step.standard(_plain(step), ops.move_axis(x, x.rank - 1, 1) if channels_last else x, **attributes)
    return _levels(step, ops.move_axis(result, 1, x.rank - 1) if channels_last else result, inputs[0], *inputs[3:])


@writes_out(ONNXRUNTIME, "QLinearConcat")
def joined(step: Operation, scale: Node, zero: Node, *inputs: Node, axis: int) -> Node:
    return _levels(step, step.standard("Concat", *_values(step, inputs), axis=axis), zero, scale, zero)


@writes_out(ONNXRUNTIME, "QLinearWhere")
def chosen(step: Operation, condition: Node, *inputs: Node) -> Node:
    return _levels(step, step.standard("Where", condition, *_values(step, inputs[:6])), inputs[0], *inputs[6:])


@writes_out(ONNXRUNTIME, "QGemm")
def gemm(
    step: Operation,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = (shapes.transpose(x) if is_turned else x for x, is_turned in ((a, transA), (b, transB)))
    sums = ops.cast(plus(step.standard("MatMulInteger", a, b, a_zero, b_zero), bias), torch.float32)
    unit = ops.mul(ops.mul(a_scale, alpha), b_scale)
    return requantised(step, sums, unit, scale, zero) if scale and zero else ops.mul(sums, unit)
