"""Arithmetic that tensors and Python numbers share, and Python's operators on scalar nodes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from stillgraph.exporters.lowering.common import is_nan
from stillgraph.exporters.lowering.oracle import MAX_VALUES, decide, require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, constant


def require_nonzero(divisor: Node) -> None:
    require(ops.invert(ops.any_of(ops.eq(divisor, 0))), "a division by zero")


def trunc(x: Node) -> Node:
    return ops.where(ops.lt(x, 0), ops.pointwise(prims.CEIL, x), ops.pointwise(prims.FLOOR, x))


def fmod(a: Node, b: Node) -> Node:
    return ops.pointwise(prims.FMOD, a, b) if a.is_float else ops.sub(a, ops.mul(ops.div(a, b), b))


def _wrong_sign(rest: Node, b: Node) -> Node:
    return ops.both(ops.invert(ops.eq(rest, 0)), ops.pointwise(prims.XOR, ops.lt(rest, 0), ops.lt(b, 0)))


def remainder(a: Node, b: Node) -> Node:
    if not a.is_float:
        return ops.mod(a, b)
    rest = fmod(a, b)
    return ops.where(_wrong_sign(rest, b), ops.add(rest, b), rest)


def floor_divide(a: Node, b: Node) -> Node:
    if not a.is_float:
        if a.bounds[0] >= 0 and b.bounds[0] >= 0:
            return ops.div(a, b)
        return ops.sub(ops.div(a, b), ops.cast(_wrong_sign(fmod(a, b), b), a.dtype))
    rest = fmod(a, b)  # `floor(a / b)` is off by one where the quotient rounds up to a whole number
    quotient = ops.sub(ops.div(ops.sub(a, rest), b), ops.cast(_wrong_sign(rest, b), a.dtype))
    return ops.where(ops.eq(b, 0), ops.div(a, b), ops.pointwise(prims.ROUND, quotient))


def logarithm(x: Node, base: float) -> Node:
    """Exact at whole powers of `base`, since a `floor` often follows."""
    rough = ops.div(ops.pointwise(prims.LOG, x), math.log(base))
    whole = ops.pointwise(prims.ROUND, rough)
    return ops.where(ops.eq(ops.pointwise(prims.POW, base, whole), x), whole, rough)


def whole_power(x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent else ops.full(x.shape, 1, x.dtype)
    half = whole_power(x, exponent // 2)
    return ops.mul(ops.mul(half, half), x) if exponent % 2 else ops.mul(half, half)


def integer_power(base: Node, exponent: Node) -> Node:
    """By squaring, for an exponent that is not negative. Runtimes go through floats, which lose bits."""
    result = ops.full(ops.broadcast_shape([base.shape, exponent.shape]), 1, base.dtype)
    for _ in range(max(exponent.bounds[1], 0).bit_length()):
        result = ops.where(ops.eq(ops.mod(exponent, 2), 1), ops.mul(result, base), result)
        base, exponent = ops.mul(base, base), ops.div(exponent, 2)
    return result


def _power_of_two(exponent: Node, most: int) -> Node:
    powers = constant((torch.ones((), dtype=torch.int64) << torch.arange(most + 1)).to(exponent.dtype))
    return ops.gather(powers, ops.clamp_index(ops.cast(exponent, torch.int64), most), 0)


def shifted_left(x: Node, count: Node) -> Node:
    """As in torch, a count that is negative or leaves no bit gives 0."""
    last = torch.iinfo(x.dtype).bits - 1
    return ops.where(ops.both(ops.le(0, count), ops.le(count, last)), ops.mul(x, _power_of_two(count, last)), 0)


def shifted_right(x: Node, count: Node) -> Node:
    """As in torch, a count that is negative or leaves no bit gives the sign."""
    last = torch.iinfo(x.dtype).max.bit_length() - 1
    sign = ops.sub(0, ops.cast(ops.lt(x, 0), x.dtype))
    return ops.where(ops.both(ops.le(0, count), ops.le(count, last)), floor_divide(x, _power_of_two(count, last)), sign)


def is_infinite(x: Node) -> Node:
    return ops.eq(ops.pointwise(prims.ABS, x), torch.inf)


def is_finite(x: Node) -> Node:
    return ops.lt(ops.pointwise(prims.ABS, x), torch.inf)


def _round_to(x: Node, digits: Node) -> Node:
    factor = ops.pointwise(prims.POW, 10.0, digits)
    scaled = ops.mul(x, factor)
    return ops.where(
        ops.lt(ops.pointwise(prims.ABS, scaled), 2.0**52), ops.div(ops.pointwise(prims.ROUND, scaled), factor), x
    )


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
    "is_integer": lambda a: ops.both(is_finite(a), ops.eq(ops.pointwise(prims.FLOOR, a), a)),
    "round_to": _round_to,
    "pos": lambda a: a,
    "float": lambda a: a,
}
ON_BITS = {prims.AND: prims.BITWISE_AND, prims.OR: prims.BITWISE_OR, prims.XOR: prims.BITWISE_XOR}
_LOGICAL = {op.name: op for op in ON_BITS}
_AS_PRIMITIVE = {
    op.name: op
    for op in (
        prims.ADD,
        prims.SUB,
        prims.MUL,
        prims.POW,
        prims.NEG,
        prims.ABS,
        prims.FLOOR,
        prims.CEIL,
        prims.ROUND,
        prims.SQRT,
        prims.EXP,
        prims.LOG,
        prims.SIN,
        prims.COS,
        prims.TANH,
    )
}
_GROWING = {"add", "sub", "mul", "neg", "abs", "pow", "lshift"}
OPERATIONS = {*_ON_SIZES, *_ON_FLOATS, *_AS_PRIMITIVE, *_LOGICAL, "ne", "gt", "ge", "not", "ite", "lshift", "rshift"}
_TOO_LARGE = "a Python int is too large for int64"
_SURELY_INT64 = 0.999 * 2.0**63  # leaves room for the rounding of a float32 estimate


def fits_int64(low: int, high: int) -> bool:
    return low >= -(2**63) and high < 2**63


def _may_overflow(name: str, operands: Sequence[Node]) -> bool:
    if name not in _GROWING or any(x.is_float for x in operands):
        return False
    a, b = operands[0].bounds, operands[-1].bounds
    if name in ("pow", "lshift"):
        largest = max(map(abs, a))
        return (largest > 1 or name == "lshift") and (
            b[1] > 63 or (largest ** max(b[1], 0) if name == "pow" else largest << max(b[1], 0)) >= 2**63
        )
    function = getattr(operator, name)
    corners = [function(*corner) for corner in itertools.product(*(x.bounds for x in operands))]
    return not fits_int64(min(corners), max(corners))


def needs_plain_ints(name: str, operands: Sequence[Node]) -> bool:
    """Whether the result may leave int64, and the operands have few enough values to try each."""
    return _may_overflow(name, operands) and math.prod(x.bounds[1] - x.bounds[0] + 1 for x in operands) <= MAX_VALUES


def _require_int64(name: str, operands: Sequence[Node]) -> None:
    """Python's integers grow as they need, and the graph's wrap round."""
    a, *rest = (ops.cast(x, torch.float32) for x in operands)
    estimate = (
        ops.mul(a, ops.pointwise(prims.POW, 2.0, *rest))
        if name == "lshift"
        else ops.pointwise(_AS_PRIMITIVE[name], a, *rest)
    )
    require(ops.lt(ops.pointwise(prims.ABS, estimate), _SURELY_INT64), _TOO_LARGE, "range")


def apply(name: str, *operands: Node) -> Node:
    """Python's operator or `math` function `name`, on scalars of bool, int64 or float64."""
    if name in ("gt", "ge"):
        return apply({"gt": "lt", "ge": "le"}[name], *operands[::-1])
    if name in ("ne", "not"):
        return ops.invert(apply("eq", *operands) if name == "ne" else operands[0])
    if name == "ite":
        return ops.where(*operands)
    if name in _LOGICAL and all(x.dtype == torch.bool for x in operands):
        return ops.pointwise(_LOGICAL[name], *operands)
    if name in ("truediv", "floordiv", "mod"):
        require_nonzero(operands[1])
    if not any(x.is_float for x in operands):
        result = _on_integers(name, [ops.cast(x, torch.int64) for x in operands])
        if result is not None:
            return result
    elif name in (*_LOGICAL, "lshift", "rshift"):
        raise TypeError(f"unsupported operand type(s) for {name}: 'float'")
    return _on_floats(name, [ops.cast(x, torch.float64) for x in operands])


def _on_integers(name: str, operands: list[Node]) -> Node | None:
    """None where the result is a float."""
    first, last = operands[0], operands[-1]
    if name == "pow" and not decide(sizes.less_equal(0, last)):
        return None
    if name in ("lshift", "rshift"):
        require(sizes.less_equal(0, last), "a shift by a negative count")
    if _may_overflow(name, operands):
        _require_int64(name, operands)
    if name in _LOGICAL:
        return ops.pointwise(ON_BITS[_LOGICAL[name]], *operands)
    if name in ("lshift", "rshift"):
        return (shifted_left if name == "lshift" else shifted_right)(first, last)
    if name == "pow":
        is_short = last.is_constant and last.bounds[0] <= 8 and _largest_coefficient(first) ** last.bounds[0] < 2**62
        return sizes.node(sizes.product([first] * last.bounds[0])) if is_short else integer_power(first, last)
    if name == "floordiv" and _is_near_the_limits(first, last) and sizes.exact_quotient(first, last) is None:
        if first.bounds[0] == -(2**63) and last.bounds[0] < 0:
            require(ops.invert(ops.both(ops.eq(first, -(2**63)), ops.eq(last, -1))), _TOO_LARGE, "range")
        return floor_divide(first, last)
    if name in ("add", "sub", "mul") and _largest_coefficient(first) * _largest_coefficient(last) >= 2**62:
        return ops.pointwise(_AS_PRIMITIVE[name], first, last)
    return sizes.node(_ON_SIZES[name](*map(as_size, operands))) if name in _ON_SIZES else None


def _is_near_the_limits(dividend: Node, divisor: Node) -> bool:
    """Then the way in which sizes are divided, by first taking off the remainder, could wrap round."""
    return (
        min(dividend.bounds[0], divisor.bounds[0]) < 0 and max(map(abs, (*dividend.bounds, *divisor.bounds))) >= 2**62
    )


def _largest_coefficient(size: Node) -> int:
    return max(map(abs, sizes.terms_of(size).values()), default=0)


def _on_floats(name: str, operands: list[Node]) -> Node:
    x = operands[0]
    if name in ("sqrt", "log", "log2"):
        require(ops.invert((ops.lt if name == "sqrt" else ops.le)(x, 0)), "a math domain error")
    if name in ("sin", "cos"):
        require(ops.invert(is_infinite(x)), "a math domain error")
    if name == "pow":
        is_fraction = ops.both(is_finite(x), ops.lt(ops.pointwise(prims.FLOOR, operands[1]), operands[1]))
        require(ops.invert(ops.both(ops.lt(x, 0), is_fraction)), "a power is a complex number", "range")
    result = _ON_FLOATS[name](*operands) if name in _ON_FLOATS else ops.pointwise(_AS_PRIMITIVE[name], *operands)
    if name in ("pow", "exp"):
        overflows = functools.reduce(ops.both, map(is_finite, operands), is_infinite(result))
        require(ops.invert(overflows), "a division by zero, or a result out of range")
    if name in ("floor", "ceil", "trunc", "round"):
        require(ops.lt(ops.pointwise(prims.ABS, x), 2.0**63), "NaN, infinity or a number beyond int64 is made an int")
        return ops.cast(x if name == "trunc" else result, torch.int64)
    return result
