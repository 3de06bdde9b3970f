"""Operators that onnxruntime has in the default domain: those that ONNX dropped, and those that it took up later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stillgraph.exporters.from_onnx.reading.extensions import writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.lowering import shapes
from stillgraph.exporters.lowering.common import Decline
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, constant


@writes_out("", "LayerNormalization ThresholdedRelu")
def as_standardised(step: Operation, *inputs: Node, **attributes: Any) -> list[Node]:
    count = 1 + max(place for place in range(len(step.node.outputs)) if step.wants(place))
    return step.standard_results(step.op, inputs, count, **attributes)


@writes_out("", "DynamicSlice")
def dynamic_slice(step: Operation, *inputs: Node) -> Node:
    return step.standard("Slice", *inputs)


@writes_out("", "Affine")
def affine(step: Operation, x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return ops.add(ops.mul(x, alpha), beta)


@writes_out("", "Scale")
def scaled(step: Operation, x: Node, *, scale: float = 1.0) -> Node:
    return ops.mul(x, scale)


@writes_out("", "ScaledTanh")
def scaled_tanh(step: Operation, x: Node, *, alpha: float, beta: float) -> Node:
    return ops.mul(ops.pointwise(prims.TANH, ops.mul(x, beta)), alpha)


@writes_out("", "ParametricSoftplus")
def parametric_softplus(step: Operation, x: Node, *, alpha: float, beta: float) -> Node:
    return ops.mul(step.standard("Softplus", ops.mul(x, beta)), alpha)


@writes_out("", "ImageScaler")
def image_scaler(step: Operation, x: Node, *, bias: Sequence[float], scale: float = 1.0) -> Node:
    return ops.add(ops.mul(x, scale), ops.along(constant(torch.tensor(bias, dtype=x.dtype)), 1, x.rank))


@writes_out("", "Crop")
def crop(step: Operation, x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    left, top, right, bottom = border
    ends = (top + scale[0], left + scale[1]) if scale else (-bottom or None, -right or None)
    return shapes.slice_(shapes.slice_(x, 2, top, ends[0], 1), 3, left, ends[1], 1)


@writes_out("", "MeanVarianceNormalization")
def standardised(step: Operation, x: Node, *, across_channels: int = 0, normalize_variance: int = 1) -> Node:
    if x.rank != 4:
        raise Decline
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    centred = ops.sub(x, ops.reduce(x, "mean", axes, keep=True))
    spread = ops.pointwise(prims.SQRT, ops.reduce(ops.mul(centred, centred), "mean", axes, keep=True))
    return ops.div(centred, spread) if normalize_variance else centred
