"""What onnxruntime's optimisers fuse: activations, norms, embeddings and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stillgraph._onnx.domains import ONNXRUNTIME
from stillgraph.exporters.from_onnx.reading.extensions import not_followed, writes_out
from stillgraph.exporters.from_onnx.reading.step import Operation
from stillgraph.exporters.from_onnx.reading.values import Value
from stillgraph.exporters.lowering import linear, pointwise, shapes
from stillgraph.exporters.lowering.common import axis_of, broadcast, widened
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, scalar

_PARAMETERS = {  # of each activation, in their order
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def plus(x: Node, *others: Node | None) -> Node:
    for other in filter(None, others):
        x = ops.add(*broadcast(x, other))
    return x


@writes_out(ONNXRUNTIME, "Gelu BiasGelu FastGelu")
def gelu(step: Operation, x: Node, bias: Node | None = None) -> Node:
    return pointwise.gelu(plus(x, bias), "tanh" if step.op == "FastGelu" else "none")


@writes_out(ONNXRUNTIME, "QuickGelu")
def quick_gelu(step: Operation, x: Node, *, alpha: float = 1.702) -> Node:
    return ops.mul(x, ops.pointwise(prims.SIGMOID, ops.mul(x, alpha)))


@writes_out("", "SimplifiedLayerNormalization", stash_type=1)
def rms_norm(step: Operation, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5) -> list[Node]:
    wide = ops.cast(x, widened(x.dtype))
    squares = ops.reduce(ops.mul(wide, wide), "mean", range(axis_of(axis, x.rank), x.rank), keep=True)
    root = ops.pointwise(prims.SQRT, ops.add(squares, epsilon))
    normed = ops.mul(*broadcast(ops.div(wide, root), ops.cast(scale, wide.dtype)))
    return [ops.cast(normed, scale.dtype), ops.div(1, root)]


@writes_out(ONNXRUNTIME, "SkipLayerNormalization")
def skip_norm(
    step: Operation,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(x, skip, bias)
    return [step.standard("LayerNormalization", total, scale, shift, epsilon=epsilon), None, None, total]


@writes_out(ONNXRUNTIME, "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    step: Operation, x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, skip, bias)
    return [rms_norm(step, total, scale, epsilon=epsilon)[0], None, None, total]


def embedded(
    step: Operation, rows: Sequence[Node | None], scale: Node, shift: Node, mask: Node | None, epsilon: float
) -> list[Node]:
    """The norm of the sum of `rows`, the length of each sequence, and that sum."""
    total = plus(*filter(None, rows))
    is_real = ops.eq(mask, 1) if mask else ops.full(total.shape[:2], False, torch.bool)
    lengths = ops.cast(ops.reduce(ops.cast(is_real, torch.int64), "sum", [1]), torch.int32)
    return [step.standard("LayerNormalization", total, scale, shift, epsilon=epsilon), lengths, total]


@writes_out(ONNXRUNTIME, "EmbedLayerNormalization")
def embedding_norm(
    step: Operation,
    ids: Node,
    segments: Node | None,
    of_words: Node,
    of_positions: Node,
    of_segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    looked_up = (of_words, ids), (of_positions, positions or ops.iota(ids.shape[1])), (of_segments, segments)
    rows = [index and step.standard("Gather", table, index) for table, index in looked_up]
    return embedded(step, rows, scale, shift, mask, epsilon)


def _activated(step: Operation, x: Node, name: str, parameters: dict[str, float]) -> Node:
    if name not in _PARAMETERS:
        raise not_followed(step, f"the activation {name}")
    return step.standard(name, x, **parameters)


@writes_out(ONNXRUNTIME, "FusedConv")
def conv(
    step: Operation,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    skip: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Node:
    result = plus(step.standard("Conv", x, weight, bias, **window), skip)
    if activation == "Clip":
        return step.standard("Clip", result, *(scalar(end, x.dtype) for end in activation_params))
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(step, result, activation, parameters) if activation else result


@writes_out(ONNXRUNTIME, "FusedGemm")
def gemm(step: Operation, *inputs: Node, activation: str, **given: Any) -> Node:
    own = {name: value for name, value in given.items() if not name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): given[name] for name in given.keys() - own.keys()}
    return _activated(step, step.standard("Gemm", *inputs, **own), activation, parameters)


@writes_out(ONNXRUNTIME, "FusedMatMul")
def product(step: Operation, a: Node, b: Node, *, alpha: float = 1.0, **turned: int) -> Node:
    sides = []
    for x, name in ((a, "A"), (b, "B")):
        x = ops.move_axis(x, 0, x.rank - 2) if turned.pop(f"transBatch{name}", 0) else x
        sides.append(shapes.transpose(x, -2, -1) if turned.pop(f"trans{name}", 0) and x.rank > 1 else x)
    if turned:
        raise not_followed(step, ", ".join(turned))
    return ops.mul(linear.product(*sides), alpha)


@writes_out(ONNXRUNTIME, "CDist")
def distances(step: Operation, a: Node, b: Node, *, metric: str = "sqeuclidean") -> Node:
    """By products, as the kernel computes them."""
    first, second = (ops.reduce(ops.mul(x, x), "sum", [1]) for x in (a, b))
    squares = plus(ops.mul(linear.product(a, shapes.transpose(b)), -2), ops.unsqueeze(first, 1), second)
    squares = ops.pointwise(prims.RELU, squares)
    return squares if metric == "sqeuclidean" else ops.pointwise(prims.SQRT, squares)
