"""Translations of the pointwise primitives."""

from __future__ import annotations

import functools

import onnx_ir as ir
import torch

from stillgraph.exporters._onnx.builder import Builder, compute_dtype, translates
from stillgraph.rewrites._graph import Node

_SAME_NAME = (
    "sub mul div mod pow neg abs exp log sqrt reciprocal sin cos tan asin acos atan sinh cosh asinh acosh atanh "
    "tanh erf sigmoid floor ceil round sign"
)
_RENAMED = {"lt": "Less", "eq": "Equal"}


def _computed(g: Builder, node: Node, op_type: str, **attrs: object) -> ir.Value:
    dtype = compute_dtype(node.inputs[-1].dtype)
    result = g.op(op_type, *(g.typed(x, dtype) for x in node.inputs), **attrs)
    return result if node.op in ("eq", "lt", "le") else g.cast(result, dtype, node.dtype)


@translates(f"{_SAME_NAME} lt eq")
def _plain(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, _RENAMED.get(node.op, node.op.capitalize()))


@translates("and or xor not")
def _logical(g: Builder, node: Node) -> ir.Value:
    return g.op(node.op.capitalize(), *(g[x] for x in node.inputs))


@translates("bitwise_and bitwise_or bitwise_xor")
def _bitwise(g: Builder, node: Node) -> ir.Value:
    op_type = node.op.title().replace("_", "")
    g.require_opset(18, op_type)
    return _computed(g, node, op_type)


@translates("add")
def _add(g: Builder, node: Node) -> ir.Value:
    product, total = node.inputs
    if product.op == "matmul" and product.rank == 2 and total.shape == product.shape and node.dtype == torch.float32:
        return g.op("Gemm", *(g[x] for x in (*product.inputs, total)))
    return _computed(g, node, "Add")


@translates("le")
def _less_or_equal(g: Builder, node: Node) -> ir.Value:
    if g.opset >= 12:
        return _computed(g, node, "LessOrEqual")
    return g.op("Or", _computed(g, node, "Less"), _computed(g, node, "Equal"))


@translates("fmod")
def _fmod(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, "Mod", fmod=1)


def extreme(g: Builder, op_type: str, a: ir.Value, b: ir.Value, is_float: bool) -> ir.Value:
    if is_float or g.opset >= 12:
        return g.op(op_type, a, b)
    return g.op("Where", g.op("Less", a, b), *((a, b) if op_type == "Min" else (b, a)))


@translates("minimum maximum")
def _extreme(g: Builder, node: Node) -> ir.Value:
    dtype = compute_dtype(node.dtype)
    a, b = (g.typed(x, dtype) for x in node.inputs)
    return g.cast(extreme(g, node.op[:3].capitalize(), a, b, node.is_float), dtype, node.dtype)


@translates("relu")
def _relu(g: Builder, node: Node) -> ir.Value:
    if node.is_float:
        return _computed(g, node, "Relu")
    dtype = compute_dtype(node.dtype)
    return g.cast(extreme(g, "Max", g.typed(node.inputs[0], dtype), g.literal(0, dtype), False), dtype, node.dtype)


@translates("clip")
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


@translates("leaky_relu elu")
def _with_slope(g: Builder, node: Node) -> ir.Value:
    return _computed(g, node, node.op.title().replace("_", ""), alpha=next(iter(node.attrs.values())))


@translates("hardsigmoid hardswish")
def _hard(g: Builder, node: Node) -> ir.Value:
    if node.op == "hardswish" and g.opset >= 14 and g.takes("HardSwish", node.dtype):
        return _computed(g, node, "HardSwish")
    gate = _computed(g, node, "HardSigmoid", alpha=1 / 6, beta=0.5)
    return gate if node.op == "hardsigmoid" else g.op("Mul", g[node.inputs[0]], gate)


@translates("cast")
def _cast(g: Builder, node: Node) -> ir.Value:
    return g.typed(node.inputs[0], node.dtype)


@translates("where select")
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


@translates("polynomial")
def _polynomial(g: Builder, node: Node) -> ir.Value:
    products = []
    for coefficient, factors in node.attrs["terms"]:
        values = [g[node.inputs[factor]] for factor in factors]
        values += [g.literal(coefficient, node.dtype)] if coefficient != 1 or not values else []
        products.append(functools.reduce(functools.partial(g.op, "Mul"), values))
    return functools.reduce(functools.partial(g.op, "Add"), products)
