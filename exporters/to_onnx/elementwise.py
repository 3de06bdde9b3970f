"""Translations of the pointwise primitives."""

from __future__ import annotations

import functools

import onnx_ir as ir
import torch

from stillgraph._base.options import OPSET_WITH_4_AND_16_BITS
from stillgraph.exporters.to_onnx.builder import Builder, compute_dtype, named_alike, translates
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node

_SAME_NAME = (
    *(prims.SUB, prims.MUL, prims.DIV, prims.MOD, prims.POW, prims.NEG, prims.ABS, prims.SIGN),
    *(prims.EXP, prims.LOG, prims.SQRT, prims.RECIPROCAL, prims.ERF, prims.SIGMOID),
    *(prims.SIN, prims.COS),
    *(prims.SINH, prims.COSH, prims.TANH, prims.ASINH, prims.ACOSH, prims.ATANH),
    *(prims.FLOOR, prims.CEIL, prims.ROUND),
)
_RENAMED = {prims.LT: "Less", prims.EQ: "Equal"}
_VERTICAL = 1e150  # a slope whose square is still finite
_SPLITTER = 4097.0  # cuts the 24 bits of a float32 in two


def _computed(g: Builder, node: Node, op_type: str, **attrs: object) -> ir.Value:
    dtype = compute_dtype(node.inputs[-1].dtype)
    result = g.op(op_type, *(g.typed(x, dtype) for x in node.inputs), **attrs)
    return result if node.op in (prims.EQ, prims.LT, prims.LE) else g.cast(result, dtype, node.dtype)


@translates(*_SAME_NAME, *_RENAMED)
def _plain(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, _RENAMED.get(node.op, named_alike(node)))


@translates(prims.ASIN, prims.ACOS, prims.ATAN)
def _angle(g: Builder, node: Node) -> ir.Value:
    """onnxruntime has these in float32 only. The sine of what that misses brings it to float64."""
    (x,), dtype = node.inputs, node.dtype
    if dtype != torch.float64:
        return _computed(g, node, named_alike(node))
    rough = g.cast(g.op(named_alike(node), g.typed(x, torch.float32)), torch.float32, dtype)
    one, far = g.literal(1.0, dtype), _VERTICAL
    if node.op is prims.ATAN:
        slope = g.op("Max", g.op("Min", g[x], g.literal(far, dtype)), g.literal(-far, dtype))
        cosine = g.op("Div", one, g.op("Sqrt", g.op("Add", one, g.op("Mul", slope, slope))))
        sine = g.op("Mul", slope, cosine)
    else:
        other = g.op("Sqrt", g.op("Mul", g.op("Sub", one, g[x]), g.op("Add", one, g[x])))
        sine, cosine = (g[x], other) if node.op is prims.ASIN else (other, g[x])
    missed = g.op("Sub", g.op("Mul", sine, g.op("Cos", rough)), g.op("Mul", cosine, g.op("Sin", rough)))
    cubed = g.op("Mul", missed, g.op("Mul", missed, missed))
    return g.op("Add", rough, g.op("Add", missed, g.op("Div", cubed, g.literal(6.0, dtype))))


@translates(prims.AND, prims.OR, prims.XOR, prims.NOT)
def _logical(g: Builder, node: Node) -> ir.Value:
    return g.op(named_alike(node), *(g[x] for x in node.inputs))


@translates(prims.BITWISE_AND, prims.BITWISE_OR, prims.BITWISE_XOR)
def _bitwise(g: Builder, node: Node) -> ir.Value:
    op_type = named_alike(node)
    g.require_opset(18, op_type)
    return _computed(g, node, op_type)


@translates(prims.ADD)
def _add(g: Builder, node: Node) -> ir.Value:
    product, total = node.inputs
    if (
        product.op is prims.MATMUL
        and product.rank == 2
        and (total.shape == product.shape or (total.op is prims.DEQUANTIZE and total.shape == product.shape[1:]))
        and node.dtype == torch.float32
    ):
        return g.op("Gemm", *(g[x] for x in (*product.inputs, total)))
    return _computed(g, node, "Add")


@translates(prims.LE)
def _less_or_equal(g: Builder, node: Node) -> ir.Value:
    if g.opset >= 12:
        return _computed(g, node, "LessOrEqual")
    return g.op("Or", _computed(g, node, "Less"), _computed(g, node, "Equal"))


@translates(prims.TAN)
def _tan(g: Builder, node: Node) -> ir.Value:
    if g.takes("Tan", node.dtype):
        return _computed(g, node, "Tan")
    return g.op("Div", _computed(g, node, "Sin"), _computed(g, node, "Cos"))


@translates(prims.FMOD)
def _fmod(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, "Mod", fmod=1)


def extreme(g: Builder, op_type: str, a: ir.Value, b: ir.Value, is_float: bool) -> ir.Value:
    if is_float or g.opset >= 12:
        return g.op(op_type, a, b)
    return g.op("Where", g.op("Less", a, b), *((a, b) if op_type == "Min" else (b, a)))


@translates(prims.MINIMUM, prims.MAXIMUM)
def _extreme(g: Builder, node: Node) -> ir.Value:
    dtype = compute_dtype(node.dtype)
    a, b = (g.typed(x, dtype) for x in node.inputs)
    return g.cast(extreme(g, "Min" if node.op is prims.MINIMUM else "Max", a, b, node.is_float), dtype, node.dtype)


@translates(prims.RELU)
def _relu(g: Builder, node: Node) -> ir.Value:
    if node.is_float:
        return _computed(g, node, "Relu")
    dtype = compute_dtype(node.dtype)
    return g.cast(extreme(g, "Max", g.typed(node.inputs[0], dtype), g.literal(0, dtype), False), dtype, node.dtype)


@translates(prims.CLIP)
def _clip(g: Builder, node: Node) -> ir.Value:
    dtype = compute_dtype(node.dtype)
    low, high = (g.literal(node.attrs[side], dtype) for side in ("low", "high"))
    x = g.typed(node.inputs[0], dtype)
    has_kernel = g.opset >= 12 or dtype != torch.float64
    return g.cast(
        g.op("Clip", x, low, high) if has_kernel else g.op("Min", g.op("Max", x, low), high),
        dtype,
        node.dtype,
    )


@translates(prims.LEAKY_RELU, prims.ELU)
def _with_slope(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, named_alike(node), alpha=next(iter(node.attrs.values())))


@translates(prims.HARDSIGMOID, prims.HARDSWISH)
def _hard(g: Builder, node: Node) -> ir.Value:
    if node.op is prims.HARDSWISH and g.opset >= 14 and g.takes("HardSwish", node.dtype):
        return _computed(g, node, "HardSwish")
    gate = _computed(g, node, "HardSigmoid", alpha=1 / 6, beta=0.5)
    return gate if node.op is prims.HARDSIGMOID else g.op("Mul", g[node.inputs[0]], gate)


@translates(prims.ROUNDING_ERROR)
def _rounding_error(g: Builder, node: Node) -> ir.Value:
    """Without float64: the product of the factors' high halves is exact, and the rest is small beside it."""
    if g.target.computes_in_float16:  # which has no digits for it
        return g.op("Expand", g.literal(0, node.dtype), g.shape(node.shape))
    add, sub, mul = (functools.partial(g.op, name) for name in ("Add", "Sub", "Mul"))

    def halves(x: ir.Value) -> tuple[ir.Value, ir.Value]:
        scaled = mul(x, g.literal(_SPLITTER, node.dtype))
        high = sub(scaled, sub(scaled, x))
        return high, sub(x, high)

    a, b, c = (g[x] for x in node.inputs)
    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    leading, rest = mul(a_high, b_high), add(add(mul(a_high, b_low), mul(a_low, b)), c)
    return add(sub(leading, add(leading, rest)), rest)


@translates(prims.CAST)
def _cast(g: Builder, node: Node) -> ir.Value:
    return g.typed(node.inputs[0], node.dtype)


@translates(prims.WHERE, prims.BRANCH)
def _where(g: Builder, node: Node) -> ir.Value:
    condition, a, b = node.inputs
    if node.dtype != torch.bool:
        dtype = compute_dtype(node.dtype)
        return g.cast(g.op("Where", g[condition], g.typed(a, dtype), g.typed(b, dtype)), dtype, node.dtype)
    sides = [(g[condition], a), (g.op("Not", g[condition]), b)]  # onnxruntime has no boolean Where
    terms = [
        side if x.bounds[0] and not x.shape else g.op("And", side, g[x]) for side, x in sides if x.bounds[1] or x.shape
    ]
    return functools.reduce(functools.partial(g.op, "Or"), terms)


@translates(prims.POLYNOMIAL)
def _polynomial(g: Builder, node: Node) -> ir.Value:
    products = []
    for coefficient, factors in node.attrs["terms"]:
        values = [g[node.inputs[factor]] for factor in factors]
        if coefficient != 1 or not values:
            values.append(g.literal(coefficient, node.dtype))
        products.append(functools.reduce(functools.partial(g.op, "Mul"), values))
    return functools.reduce(functools.partial(g.op, "Add"), products)


@translates(prims.QUANTIZE)
def _quantize(g: Builder, node: Node) -> ir.Value:
    if node.dtype.itemsize == 2:
        g.require_opset(OPSET_WITH_4_AND_16_BITS, "QuantizeLinear to 16 bits")
    return g.op("QuantizeLinear", *(g[x] for x in node.inputs), g.literal(node.attrs["zero"], node.dtype))


@translates(prims.DEQUANTIZE)
def _dequantize(g: Builder, node: Node) -> ir.Value:
    """A scale for each channel has the shape that broadcasts along their axis."""
    levels, scale = node.inputs
    if levels.dtype.itemsize == 2:
        g.require_opset(OPSET_WITH_4_AND_16_BITS, "DequantizeLinear from 16 bits")
    values = (scale.inputs[0] if scale.op is prims.EXPAND else scale).value.flatten()
    if len(values) == 1:
        parts = g.literal(values.item(), scale.dtype), g.literal(node.attrs["zero"], levels.dtype)
        return g.op("DequantizeLinear", g[levels], *parts)
    g.require_opset(13, "DequantizeLinear by channel")
    zeros = g.literal([node.attrs["zero"]] * len(values), levels.dtype)
    return g.op("DequantizeLinear", g[levels], g.tensor(values), zeros, axis=levels.rank - scale.rank)
