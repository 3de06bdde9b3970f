"""Arithmetic that tensors and Python numbers share, and Python's operators on scalar nodes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from stillgraph.exporters._capture.oracle import decide, require
from stillgraph.exporters._lowering.common import is_nan
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, Size, as_size


def require_nonzero(divisor: Node) -> None:
    require(ops.invert(ops.any_of(ops.eq(divisor, 0))), "a division by zero")


def trunc(x: Node) -> Node:
    return ops.where(ops.lt(x, 0), ops.pointwise("ceil", x), ops.pointwise("floor", x))


def fmod(a: Node, b: Node) -> Node:
    return ops.pointwise("fmod", a, b) if a.is_float else ops.sub(a, ops.mul(ops.div(a, b), b))


def _wrong_sign(rest: Node, b: Node) -> Node:
    return ops.both(ops.invert(ops.eq(rest, 0)), ops.pointwise("xor", ops.lt(rest, 0), ops.lt(b, 0)))


def remainder(a: Node, b: Node) -> Node:
    if not a.is_float:
        return ops.mod(a, b)
    rest = fmod(a, b)
    return ops.where(_wrong_sign(rest, b), ops.add(rest, b), rest)


def floor_divide(a: Node, b: Node) -> Node:
    if not a.is_float:
        return ops.div(a if a.bounds[0] >= 0 and b.bounds[0] >= 0 else ops.sub(a, ops.mod(a, b)), b)
    rest = fmod(a, b)  # `floor(a / b)` is off by one where the quotient rounds up to a whole number
    quotient = ops.sub(ops.div(ops.sub(a, rest), b), ops.cast(_wrong_sign(rest, b), a.dtype))
    return ops.where(ops.eq(b, 0), ops.div(a, b), ops.pointwise("round", quotient))


def logarithm(x: Node, base: float) -> Node:
    """Exact at whole powers of `base`, since a `floor` often follows."""
    rough = ops.div(ops.pointwise("log", x), math.log(base))
    whole = ops.pointwise("round", rough)
    return ops.where(ops.eq(ops.pointwise("pow", base, whole), x), whole, rough)


def whole_power(x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent else ops.full(x.shape, 1, x.dtype)
    half = whole_power(x, exponent // 2)
    return ops.mul(ops.mul(half, half), x) if exponent % 2 else ops.mul(half, half)


def is_infinite(x: Node) -> Node:
    return ops.eq(ops.pointwise("abs", x), torch.inf)


def is_finite(x: Node) -> Node:
    return ops.lt(ops.pointwise("abs", x), torch.inf)


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": sizes.add,
    "sub": sizes.sub,
    "mul": sizes.mul,
    "floordiv": sizes.floor_div,
    "mod": sizes.mod,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "eq": sizes.equal,
    "lt": sizes.less,
    "le": sizes.less_equal,
    "neg": lambda a: sizes.mul(a, -1),
    "abs": lambda a: sizes.maximum(a, sizes.mul(a, -1)),
    **dict.fromkeys(("pos", "floor", "ceil", "trunc", "round"), lambda a: a),
}
_ON_FLOATS: dict[str, Callable[..., Node]] = {
    "add": ops.add,
    "sub": ops.sub,
    "mul": ops.mul,
    "truediv": ops.div,
    "floordiv": floor_divide,
    "mod": remainder,
    "min": lambda a, b: ops.where(ops.lt(b, a), b, a),
    "max": lambda a, b: ops.where(ops.lt(a, b), b, a),
    "eq": ops.eq,
    "lt": ops.lt,
    "le": ops.le,
    "trunc": trunc,
    "log2": lambda a: logarithm(a, 2.0),
    "isnan": is_nan,
    "isinf": is_infinite,
    "isfinite": is_finite,
    "pos": lambda a: a,
    "float": lambda a: a,
}
_AS_PRIMITIVE = {"neg", "abs", "floor", "ceil", "round", "sqrt", "exp", "log", "sin", "cos", "tanh", "pow"}
_LOGICAL = {"and", "or", "xor"}
OPERATIONS = {*_ON_SIZES, *_ON_FLOATS, *_AS_PRIMITIVE, *_LOGICAL, "ne", "gt", "ge", "not", "ite"}


def apply(name: str, *operands: Node) -> Node:
    """Python's operator or `math` function `name`, on scalars of bool, int64 or float64."""
    if name in ("gt", "ge"):
        return apply({"gt": "lt", "ge": "le"}[name], *operands[::-1])
    if name in ("ne", "not"):
        return ops.invert(apply("eq", *operands) if name == "ne" else operands[0])
    if name == "ite":
        return ops.where(*operands)
    if name in _LOGICAL and all(x.dtype == torch.bool for x in operands):
        return ops.pointwise(name, *operands)
    if name in ("truediv", "floordiv", "mod"):
        require_nonzero(operands[1])
    if not any(x.is_float for x in operands):
        whole = [ops.cast(x, torch.int64) for x in operands]
        if name in _LOGICAL:
            return ops.pointwise(f"bitwise_{name}", *whole)
        if name == "pow" and whole[1].is_constant and 0 <= whole[1].bounds[0] <= 8:
            return sizes.node(sizes.product([whole[0]] * whole[1].bounds[0]))
        if name == "pow" and decide(sizes.less_equal(0, whole[1])):
            return ops.pointwise("pow", *whole)
        if name in _ON_SIZES:
            return sizes.node(_ON_SIZES[name](*map(as_size, whole)))
    return _on_floats(name, [ops.cast(x, torch.float64) for x in operands])


def _on_floats(name: str, operands: list[Node]) -> Node:
    x = operands[0]
    if name in ("sqrt", "log", "log2"):
        require(ops.invert((ops.lt if name == "sqrt" else ops.le)(x, 0)), "a math domain error")
    if name == "pow":
        require(ops.invert(ops.both(ops.eq(x, 0), ops.lt(operands[1], 0))), "a division by zero")
    result = _ON_FLOATS[name](*operands) if name in _ON_FLOATS else ops.pointwise(name, *operands)
    if name in ("floor", "ceil", "trunc", "round"):
        require(ops.lt(ops.pointwise("abs", x), 2.0**63), "NaN or infinity is made an int")
        return ops.cast(x if name == "trunc" else result, torch.int64)
    return result
