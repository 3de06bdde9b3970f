"""Operators that work entry by entry."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.lowering import arithmetic
from stillgraph.exporters.lowering.common import (
    Decline,
    Number,
    Value,
    as_fill,
    as_node,
    broadcast,
    expand_to,
    floating,
    is_nan,
    plain,
    require_equal,
    result_dtype,
    widened,
)
from stillgraph.exporters.lowering.oracle import decide, require
from stillgraph.exporters.lowering.registry import lowers
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.primitives.record import Primitive, Trait
from stillgraph.rewrites.ir.primitives.types import FLOAT

Formula = Callable[..., Node]

_ERFC_TAIL = 1.5
_ERFC_TERMS = {torch.float32: 20, torch.float64: 80}
_NEGATIVE_ZERO_HAS_AN_ANGLE = bool(torch.tensor(-0.0, device="cpu").angle())  # in newer releases of torch


def computed(formula: Formula, *values: Value, to_float: bool = False, exact: bool = False) -> Node:
    """`formula` on promoted and broadcast operands. Unless `exact`, halves and booleans are widened for it."""
    dtype = floating(result_dtype(*values)) if to_float else result_dtype(*values)
    inner = dtype if exact else torch.int32 if dtype == torch.bool else widened(dtype)
    operands = [as_node(ops.cast(v, dtype) if isinstance(v, Node) and v.shape else v, inner) for v in values]
    result = formula(*broadcast(*operands))
    return result if result.dtype == torch.bool else ops.cast(result, dtype)


def _primitive(op: Primitive) -> Formula:
    return lambda *operands: ops.pointwise(op, *operands)


_exp, _log, _tanh, _sqrt, _abs, _sigmoid = map(
    _primitive, (prims.EXP, prims.LOG, prims.TANH, prims.SQRT, prims.ABS, prims.SIGMOID)
)


def _log1p(x: Node) -> Node:
    """Corrects for what `1 + x` rounds away."""
    total = ops.add(x, 1)
    kept = ops.sub(total, 1)
    corrected = ops.where(ops.eq(kept, x), _log(total), ops.mul(_log(total), ops.div(x, kept)))
    return ops.where(ops.eq(total, 1), x, corrected)


def _expm1(x: Node) -> Node:
    near_zero = ops.mul(_tanh(ops.mul(x, 0.5)), ops.add(_exp(x), 1))
    return ops.where(ops.lt(_abs(x), 0.5), near_zero, ops.sub(_exp(x), 1))


def _erfc(x: Node, is_scaled: bool = False) -> Node:
    """`1 - erf(x)` has no digits left in the tail. There Laplace's continued fraction converges fast."""
    far = ops.maximum(x, _ERFC_TAIL)
    fraction = far
    for term in range(_ERFC_TERMS[x.dtype], 0, -1):
        fraction = ops.add(far, ops.div(term / 2, fraction))
    near, divisor = ops.sub(1, ops.pointwise(prims.ERF, x)), ops.mul(fraction, math.sqrt(math.pi))
    if is_scaled:
        return ops.where(ops.lt(_ERFC_TAIL, x), ops.div(1, divisor), ops.mul(near, _exp(ops.mul(x, x))))
    return ops.where(ops.lt(_ERFC_TAIL, x), ops.div(_exp(ops.pointwise(prims.NEG, ops.mul(far, far))), divisor), near)


def _is_negative(x: Node) -> Node:
    """The sign bit, so also true for -0.0."""
    return ops.either(ops.lt(x, 0), ops.lt(ops.div(1, x), 0))


def _angle(x: Node) -> Node:
    is_left = _is_negative(x) if _NEGATIVE_ZERO_HAS_AN_ANGLE else ops.lt(x, 0)
    return ops.where(is_nan(x), x, ops.mul(ops.cast(is_left, x.dtype), math.pi))


def _atan2(y: Node, x: Node) -> Node:
    side = ops.where(_is_negative(y), ops.full((), -1, y.dtype), 1)
    slope = ops.where(
        ops.eq(_abs(y), _abs(x)), ops.mul(ops.pointwise(prims.SIGN, y), ops.pointwise(prims.SIGN, x)), ops.div(y, x)
    )
    angle = ops.pointwise(prims.ATAN, slope)
    return ops.where(_is_negative(x), ops.add(angle, ops.mul(side, math.pi)), angle)


def _hypot(a: Node, b: Node) -> Node:
    """Without squares that could overflow or vanish."""
    longer, shorter = ops.maximum(_abs(a), _abs(b)), ops.minimum(_abs(a), _abs(b))
    ratio = ops.where(ops.eq(longer, 0), 0, ops.div(shorter, longer))
    length = ops.mul(longer, _sqrt(ops.add(ops.mul(ratio, ratio), 1)))
    return ops.where(ops.either(arithmetic.is_infinite(a), arithmetic.is_infinite(b)), torch.inf, length)


def _sign(x: Node) -> Node:
    return ops.sub(ops.cast(ops.lt(0, x), x.dtype), ops.cast(ops.lt(x, 0), x.dtype))


def _with_prims(names: str) -> str:
    """torch's decompositions reach some operators under the same name in `prims`."""
    return " ".join([names, *(f"prims::{name}" for name in names.split() if "." not in name)])


def _unary(names: str, formula: Formula, to_float: bool = True, exact: bool = False) -> None:
    lowers(_with_prims(names))(lambda x: computed(formula, x, to_float=to_float, exact=exact))


def _binary(names: str, formula: Formula, to_float: bool = False, exact: bool = False) -> None:
    lowers(_with_prims(names))(lambda x, other: computed(formula, x, other, to_float=to_float, exact=exact))


def _on_floats_only(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


def _float_test(test: Formula, otherwise: bool) -> Formula:
    return lambda x: test(x) if x.is_float else ops.full(x.shape, otherwise, torch.bool)


def _dividing(formula: Formula) -> Formula:
    def checked(a: Node, b: Node) -> Node:
        if not a.is_float and b.bounds[0] <= 0 <= b.bounds[1]:
            arithmetic.require_nonzero(ops.expand(b, ops.broadcast_shape([a.shape, b.shape])))
        return formula(a, b)

    return checked


def _bitwise(op: Primitive) -> Formula:
    return lambda a, b: ops.pointwise(op if a.dtype == torch.bool else arithmetic.ON_BITS[op], a, b)


def _logical(op: Primitive) -> Formula:
    return lambda x, other: ops.pointwise(op, *broadcast(ops.cast(x, torch.bool), ops.cast(other, torch.bool)))


def _register_tables() -> None:
    for op in prims.ALL:
        if op in (prims.FLOOR, prims.CEIL, prims.ROUND):
            _unary(op.name, _on_floats_only(_primitive(op)), to_float=False, exact=True)
        elif op in (prims.NEG, prims.ABS, prims.RELU, prims.HARDSIGMOID, prims.HARDSWISH):
            _unary(op.name, _primitive(op), to_float=False, exact=True)
        elif Trait.POINTWISE in op.traits and op.types.inputs == (FLOAT,) and not op.attrs:
            _unary(op.name, _primitive(op))
    for op in arithmetic.ON_BITS:
        _binary(f"bitwise_{op} __{op}__", _bitwise(op), exact=True)
        lowers(f"logical_{op}")(_logical(op))
    _unary("trunc", _on_floats_only(arithmetic.trunc), to_float=False)
    _unary("sign sgn", _sign, to_float=False)
    _unary("rsqrt", lambda x: ops.pointwise(prims.RECIPROCAL, _sqrt(x)))
    _unary("log2", lambda x: arithmetic.logarithm(x, 2.0))
    _unary("log10", lambda x: arithmetic.logarithm(x, 10.0))
    _unary("exp2", lambda x: ops.pointwise(prims.POW, 2.0, x))
    _unary("log1p", _log1p)
    _unary("expm1", _expm1)
    _unary("erfc", _erfc)
    _unary("special_erfcx", lambda x: _erfc(x, is_scaled=True))
    _unary("silu", lambda x: ops.mul(x, _sigmoid(x)))
    _unary("signbit", _is_negative)
    _unary("relu6", lambda x: _clamped(x, 0, 6), to_float=False, exact=True)
    _unary("isnan", _float_test(is_nan, False), to_float=False)
    _unary("isinf", _float_test(arithmetic.is_infinite, False), to_float=False)
    _unary("isfinite", _float_test(arithmetic.is_finite, True), to_float=False)
    _unary("logical_not", lambda x: ops.invert(ops.cast(x, torch.bool)), to_float=False, exact=True)
    _unary("bitwise_not", lambda x: ops.invert(x) if x.dtype == torch.bool else ops.sub(-1, x), False, True)
    _binary("mul", ops.mul)
    _binary("minimum min.other", ops.minimum, exact=True)
    _binary("maximum max.other", ops.maximum, exact=True)
    _binary("eq", ops.eq, exact=True)
    _binary("ne", lambda a, b: ops.invert(ops.eq(a, b)), exact=True)
    _binary("lt", ops.lt, exact=True)
    _binary("le", ops.le, exact=True)
    _binary("gt", lambda a, b: ops.lt(b, a), exact=True)
    _binary("ge", lambda a, b: ops.le(b, a), exact=True)
    _binary("floor_divide", _dividing(arithmetic.floor_divide))
    _binary("remainder", _dividing(arithmetic.remainder))
    _binary("fmod", _dividing(arithmetic.fmod))
    _binary("atan2", _atan2, to_float=True)
    _binary(
        "copysign",
        lambda a, b: ops.where(_is_negative(b), ops.pointwise(prims.NEG, _abs(a)), _abs(a)),
        to_float=True,
    )
    _binary("fmax", lambda a, b: ops.where(ops.either(is_nan(a), ops.lt(a, b)), b, a))
    _binary("fmin", lambda a, b: ops.where(ops.either(is_nan(a), ops.lt(b, a)), b, a))
    _binary("hypot", _hypot, to_float=True)
    _binary("bitwise_left_shift __lshift__", arithmetic.shifted_left)
    _binary("bitwise_right_shift __rshift__", arithmetic.shifted_right)
    _unary("log_sigmoid", lambda x: ops.sub(ops.minimum(x, 0), _log1p(_exp(ops.pointwise(prims.NEG, _abs(x))))))
    _unary("angle", _angle)


@lowers("add prims::add")
def add(x: Value, other: Value, alpha: Value = 1) -> Node:
    return computed(lambda a, b: ops.add(a, ops.mul(b, as_node(alpha, b.dtype))), x, other)


@lowers("sub prims::sub")
def sub(x: Value, other: Value, alpha: Value = 1) -> Node:
    return computed(lambda a, b: ops.sub(a, ops.mul(b, as_node(alpha, b.dtype))), x, other)


@lowers("rsub")
def rsub(x: Value, other: Value, alpha: Value = 1) -> Node:
    return sub(other, x, alpha)


@lowers("div true_divide")
def div(x: Value, other: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return computed(ops.div, x, other, to_float=True)
    if rounding_mode == "floor":
        return computed(_dividing(arithmetic.floor_divide), x, other)
    return computed(_dividing(lambda a, b: _on_floats_only(arithmetic.trunc)(ops.div(a, b))), x, other)


@lowers("pow")
def power(x: Value, exponent: Value) -> Node:
    def formula(base: Node, times: Node) -> Node:
        if isinstance(exponent, (int, float)) and exponent in ((1, 2, 3) if base.is_float else range(64)):
            return arithmetic.whole_power(base, int(exponent))
        if isinstance(exponent, float) and exponent == 0.5:
            return _sqrt(base)
        if base.is_float:
            return ops.pointwise(prims.POW, base, times)
        if times.bounds[0] >= 0:
            return arithmetic.integer_power(base, times)
        is_negative = ops.lt(times, 0)  # then only 1 and -1 give more than a fraction
        whole = arithmetic.integer_power(base, ops.maximum(ops.where(is_negative, ops.mod(times, 2), times), 0))
        return ops.where(ops.both(is_negative, ops.invert(ops.eq(_abs(base), 1))), 0, whole)

    return computed(formula, x, exponent)


@lowers("round.decimals")
def round_to(x: Node, decimals: int) -> Node:
    up, down = (ops.mul, ops.div) if decimals >= 0 else (ops.div, ops.mul)
    return computed(lambda v: down(ops.pointwise(prims.ROUND, up(v, 10.0 ** abs(decimals))), 10.0 ** abs(decimals)), x)


def _clamped(x: Node, low: Value | None, high: Value | None) -> Node:
    if x.is_float and isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high:
        return ops.pointwise(prims.CLIP, x, low=float(low), high=float(high))
    for bound, limit in ((low, ops.maximum), (high, ops.minimum)):
        x = x if bound is None else computed(limit, x, bound, exact=True)
    return x


@lowers("clamp clamp_min clamp_max")
def clamp(x: Node, min: Value | None = None, max: Value | None = None) -> Node:
    return _clamped(ops.cast(x, result_dtype(x, *(b for b in (min, max) if b is not None))), min, max)


@lowers("hardtanh")
def hardtanh(x: Node, min_val: float, max_val: float) -> Node:
    return ops.cast(_clamped(x, min_val, max_val), x.dtype)


@lowers("leaky_relu")
def leaky_relu(x: Node, negative_slope: Value) -> Node:
    return ops.pointwise(prims.LEAKY_RELU, x, slope=float(plain(negative_slope)))


@lowers("elu")
def elu(x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    if input_scale != 1:
        raise Decline
    return computed(lambda v: ops.mul(ops.pointwise(prims.ELU, v, alpha=float(alpha)), scale), x)


@lowers("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    def formula(v: Node) -> Node:
        if approximate == "tanh":
            step = _tanh(ops.mul(ops.add(v, ops.mul(arithmetic.whole_power(v, 3), 0.044715)), math.sqrt(2 / math.pi)))
        else:
            step = ops.pointwise(prims.ERF, ops.div(v, math.sqrt(2)))
        return ops.mul(ops.mul(v, ops.add(step, 1)), 0.5)

    return computed(formula, x)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(condition: Node, x: Value, other: Value) -> Node:
    dtype = result_dtype(x, other)
    return ops.where(*broadcast(ops.cast(condition, torch.bool), as_node(x, dtype), as_node(other, dtype)))


@lowers("prims::where")
def prims_where(pred: Node, x: Value, b: Value) -> Node:
    return where(pred, x, b)


@lowers("masked_fill")
def masked_fill(x: Node, mask: Node, value: Value) -> Node:
    return ops.where(*broadcast(mask, as_fill(value, x.dtype), x))


@lowers("_to_copy clone lift_fresh_copy prims::convert_element_type prims::clone")
def to_copy(x: Node, dtype: torch.dtype | None = None) -> Node:
    if dtype is not None and dtype.is_complex:
        raise Unsupported("Complex numbers cannot be part of the graph.")
    made = ops.cast(x, dtype or x.dtype)
    return _with_clamps_of(x, made) if x.is_float and dtype in (torch.int32, torch.int64) and x.rank < 2 else made


def _with_clamps_of(x: Node, whole: Node) -> Node:
    """A clamped float's limits as bounds of its integer. A slice from one such corner to another is then bounded."""
    while x.has(Trait.MOVING) or x.op in (prims.FLOOR, prims.CEIL, prims.ROUND):
        x = x.inputs[0]
    low, high = (x.attrs["low"], x.attrs["high"]) if x.op is prims.CLIP else (-math.inf, math.inf)
    if x.op in (prims.MINIMUM, prims.MAXIMUM) and x.inputs[1].is_constant and not x.inputs[1].shape:
        limit = float(x.inputs[1].value)
        low, high = (low, limit) if x.op is prims.MINIMUM else (limit, high)
    whole = ops.maximum(whole, math.floor(low)) if abs(low) < EXACT_IN_FLOAT else whole
    return ops.minimum(whole, math.ceil(high)) if abs(high) < EXACT_IN_FLOAT else whole


@lowers("copy")
def copy(x: Node, src: Value) -> Node:
    return expand_to(as_node(src, x.dtype), x.shape)


def _only_entry(x: Node) -> Node:
    require_equal(sizes.product(x.shape), 1, "a tensor without exactly one element is made a number")
    return ops.reshape(x, ()) if x.is_static else ops.pick(ops.flatten(x), 0, 0)


@lowers("_local_scalar_dense item")
def item(x: Node) -> Number:
    x = _only_entry(x)
    if x.op is prims.REDUCE and x.attrs["kind"] == "sum" and x.dtype == torch.int64:
        summed = x.inputs[0]
        if summed.op is prims.CAST and summed.inputs[0].dtype == torch.bool:  # the very size of `x[mask]`
            return Number(sizes.node(ops.count(ops.flatten(summed.inputs[0]))))
    return Number(x if x.dtype == torch.bool else ops.cast(x, torch.float64 if x.is_float else torch.int64))


@lowers("is_nonzero")
def is_nonzero(x: Node) -> Number:
    return Number(ops.cast(_only_entry(x), torch.bool))


@lowers("equal")
def equal(x: Node, other: Node) -> Number | bool:
    if x.rank != other.rank or not all(decide(sizes.equal(m, n)) for m, n in zip(x.shape, other.shape, strict=True)):
        return False
    return Number(ops.invert(ops.any_of(ops.invert(computed(ops.eq, x, other, exact=True)))))


@lowers("allclose")
def allclose(x: Node, other: Node, rtol: float, atol: float, equal_nan: bool) -> Number:
    def is_close(a: Node, b: Node) -> Node:
        gap = _abs(ops.sub(a, b))
        near = ops.both(arithmetic.is_finite(gap), ops.le(gap, ops.add(ops.mul(_abs(b), rtol), atol)))
        near = ops.either(near, ops.eq(a, b))
        return ops.either(near, ops.both(is_nan(a), is_nan(b))) if equal_nan else near

    return Number(ops.invert(ops.any_of(ops.invert(computed(is_close, x, other, to_float=True)))))


@lowers("_assert_async")
def assert_async(x: Node, assert_msg: str = "an assertion fails") -> None:
    require(ops.cast(_only_entry(x), torch.bool), assert_msg)


_register_tables()
