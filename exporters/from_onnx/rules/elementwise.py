"""Operators that work entry by entry."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from stillgraph.exporters.from_onnx.reading import idioms
from stillgraph.exporters.from_onnx.reading.step import Operation, reads
from stillgraph.exporters.from_onnx.reading.values import Value, dtype_of
from stillgraph.exporters.lowering import arithmetic, pointwise
from stillgraph.exporters.lowering.common import Decline, broadcast, is_nan
from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.primitives.record import Primitive

_ONE_PRIMITIVE = """
Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Neg Reciprocal Relu Round Sigmoid
Sign Sin Sinh Sqrt Tan Tanh And Or Xor Add Sub Mul
""".split()
_OTHER_NAMES = {
    "Equal": prims.EQ,
    "Less": prims.LT,
    "LessOrEqual": prims.LE,
    "BitwiseAnd": prims.BITWISE_AND,
    "BitwiseOr": prims.BITWISE_OR,
    "BitwiseXor": prims.BITWISE_XOR,
}


def _applied(op: Primitive, step: Operation) -> Node:
    result = ops.pointwise(op, *broadcast(*step.tensors))
    return idioms.as_layer_norm(result) or result


def _folding(combine: Callable[[Node, Node], Node], step: Operation) -> Node:
    result = functools.reduce(lambda a, b: combine(*broadcast(a, b)), step.tensors)
    return idioms.as_clip(result) or result


_BY_NAME = {op.name: op for op in prims.ALL}
for _name, _op in ({name: _BY_NAME[name.lower()] for name in _ONE_PRIMITIVE} | _OTHER_NAMES).items():
    reads(_name)(functools.partial(_applied, _op))
for _name, _combine in {"Min": ops.minimum, "Max": ops.maximum, "Sum": ops.add}.items():
    reads(_name)(functools.partial(_folding, _combine))
reads("Mean")(lambda step: ops.div(_folding(ops.add, step), len(step.inputs)))
reads("Greater")(lambda step: ops.lt(*broadcast(step[1], step[0])))
reads("GreaterOrEqual")(lambda step: ops.le(*broadcast(step[1], step[0])))
reads("Not")(lambda step: ops.invert(step[0]))
reads("BitwiseNot")(lambda step: ops.sub(-1, step[0]))
reads("IsNaN")(lambda step: is_nan(step[0]))
reads("Where")(lambda step: ops.where(*broadcast(*step.tensors)))
reads("Identity")(lambda step: step.inputs[0])
reads("CastLike")(lambda step: ops.cast(step[0], step[1].dtype))
reads("LeakyRelu")(lambda step: pointwise.leaky_relu(step[0], step.attr("alpha")))
reads("Elu")(lambda step: pointwise.elu(step[0], step.attr("alpha"), 1, 1))
reads("Gelu")(lambda step: pointwise.gelu(step[0], step.attr("approximate")))


@reads("Cast")
def cast(step: Operation) -> Node:
    return ops.cast(step[0], dtype_of(step.attr("to")))


@reads("Div")
def div(step: Operation) -> Node:
    a, b = broadcast(*step.tensors)
    if not a.is_float and b.bounds[0] <= 0 <= b.bounds[1]:
        arithmetic.require_nonzero(b)
    return ops.div(a, b)


@reads("Mod")
def mod(step: Operation) -> Node:
    a, b = broadcast(*step.tensors)
    if not a.is_float and b.bounds[0] <= 0 <= b.bounds[1]:
        arithmetic.require_nonzero(b)
    return (arithmetic.fmod if step.attr("fmod") else arithmetic.remainder)(a, b)


@reads("Pow")
def power(step: Operation) -> Node:
    base, exponent = step.tensors
    if exponent.is_constant and not exponent.shape and exponent.value.item() in (2, 3):
        return arithmetic.whole_power(base, int(exponent.value.item()))
    dtype = base.dtype if base.is_float else torch.float64  # as onnxruntime computes it
    return ops.cast(ops.pointwise(prims.POW, *(ops.cast(x, dtype) for x in broadcast(base, exponent))), base.dtype)


@reads("Clip")
def clip(step: Operation) -> Node:
    bounds = [step.attr(name) if step.version < 11 else step.scalar(at) for at, name in enumerate(("min", "max"), 1)]
    low, high = (x.value.item() if isinstance(x, Node) and x.is_constant else x for x in bounds)
    if step[0].is_float:  # a bound that is left out still clips an infinity
        low, high = (sign * torch.finfo(step[0].dtype).max if x is None else x for sign, x in ((-1, low), (1, high)))
    return pointwise.clamp(step[0], low, high)


@reads("HardSigmoid")
def hard_sigmoid(step: Operation) -> Node:
    slope, shift = step.attr("alpha"), step.attr("beta")
    if (torch.tensor(slope), shift) == (torch.tensor(1 / 6), 0.5):
        return ops.pointwise(prims.HARDSIGMOID, step[0])
    return pointwise.clamp(ops.add(ops.mul(step[0], slope), shift), 0.0, 1.0)


@reads("PRelu")
def prelu(step: Operation) -> Node:
    x, slope = broadcast(*step.tensors)
    return ops.where(ops.lt(x, 0), ops.mul(x, slope), x)


@reads("Softplus")
def softplus(step: Operation) -> Node:
    """ONNX's definition overflows, and runtimes do not."""
    if step[0].is_static and not step.reader.is_batched:
        raise Decline
    small = ops.pointwise(prims.EXP, ops.pointwise(prims.NEG, ops.pointwise(prims.ABS, step[0])))
    return ops.add(ops.maximum(step[0], 0), ops.pointwise(prims.LOG, ops.add(small, 1)))


@reads("IsInf")
def is_infinite(step: Operation) -> Node:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if step.attr(name)]
    found = (ops.eq(step[0], sign * torch.inf) for sign in signs)
    return functools.reduce(ops.either, found, ops.full(step[0].shape, False, torch.bool))


@reads("Dropout")
def dropout(step: Operation) -> list[Value]:
    ratio, is_training = step.scalar(1), step.scalar(2)
    if is_training is not None:
        drops = is_training if ratio is None else ops.both(is_training, ops.lt(0, ratio))
        require(ops.invert(drops), "this dropout is in training mode", "range")
    return [step[0], ops.full(step[0].shape, 1, torch.bool if step.version >= 10 else step[0].dtype)]
