"""The ufuncs. NumPy itself is asked for the dtype of each loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_numpy import converting
from stillgraph.exporters.from_numpy.array import COMPARISONS, Array
from stillgraph.exporters.from_numpy.converting import as_operand, blank, in_dtype, is_weak
from stillgraph.exporters.from_numpy.dtypes import OBJECT, DType
from stillgraph.exporters.from_numpy.rules.registry import follows
from stillgraph.exporters.lowering.composing import require_all

Formula = Callable[..., Tensor]


def _by_zero_is_zero(formula: Formula) -> Formula:
    def divided(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return formula(a, b)
        return torch.where(b == 0, 0, formula(a, torch.where(b == 0, 1, b)))

    return divided


def _power(base: Tensor, exponent: Any) -> Tensor:
    if not base.is_floating_point():
        require_all(exponent >= 0, "integers to negative integer powers are not allowed")
    return torch.pow(base, exponent)


def _reciprocal(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return x.reciprocal()
    require_all(x != 0, "the reciprocal of the integer 0 has no defined value", "range")
    return torch.where(x.abs() == 1, x, 0)


def _shifting(formula: Formula, is_left: bool) -> Formula:
    """A shift by the width or more leaves nothing but the sign."""

    def shifted(x: Tensor, bits: Tensor) -> Tensor:
        is_within = (bits >= 0) & (bits < 8 * x.itemsize)
        rest = torch.zeros_like(x) if is_left else -(x < 0).to(x.dtype)
        return torch.where(is_within, formula(x, torch.where(is_within, bits, 0)), rest)

    return shifted


def _in_float64(native: Formula, formula: Formula) -> Formula:
    """onnxruntime has these for narrower floats only."""
    return lambda x: formula(x) if x.dtype == torch.float64 else native(x)


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = torch.log1p(size + size * (size / (1 + torch.hypot(size, torch.ones_like(size)))))
    return torch.copysign(torch.where(size < 1e150, near, size.log() + math.log(2)), x)


def _sinh(x: Tensor) -> Tensor:
    return (x / 2).tanh() * (_cosh(x) + 1)


def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()
    return root / 2 * root + (-x.abs()).exp() / 2


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, a + math.log(2), torch.maximum(a, b) + (-(a - b).abs()).exp().log1p())


def _unless_whole(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_floating_point() else x


_ALIKE = """
add subtract multiply true_divide negative square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tanh arcsin arccos
arctan arctan2 hypot copysign signbit maximum minimum fmax fmin equal not_equal less less_equal greater greater_equal
logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor isnan isinf isfinite
"""
FORMULAS: dict[str, Formula] = {
    **{name: getattr(torch, {"equal": "eq"}.get(name, name)) for name in _ALIKE.split()},
    **{name: _by_zero_is_zero(getattr(torch, name)) for name in ("floor_divide", "remainder", "fmod")},
    **{name: _unless_whole(getattr(torch, name)) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(("absolute", "fabs"), lambda x: x if x.dtype == torch.bool else x.abs()),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("power", "float_power"), _power),
    "positive": lambda x: x,
    "rint": torch.round,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "reciprocal": _reciprocal,
    "invert": torch.bitwise_not,
    "left_shift": _shifting(torch.bitwise_left_shift, is_left=True),
    "right_shift": _shifting(torch.bitwise_right_shift, is_left=False),
    "logaddexp": _logaddexp,
    "tan": _in_float64(torch.tan, lambda x: x.sin() / x.cos()),
    "sinh": _in_float64(torch.sinh, _sinh),
    "cosh": _in_float64(torch.cosh, _cosh),
    "arcsinh": _in_float64(torch.asinh, _asinh),
    "arctanh": _in_float64(torch.atanh, lambda x: (x.log1p() - (-x).log1p()) / 2),
}
_ON_OBJECTS = "add subtract multiply negative positive absolute".split()


def _loop_of(ufunc: np.ufunc, operands: list[Any], dtype: Any) -> tuple[DType, DType]:
    """The dtype in which it computes, and that of its result."""
    blanks = list(map(blank, operands))
    result = np.asarray(ufunc(*blanks, dtype=dtype)).dtype
    if any(getattr(x, "dtype", None) == OBJECT for x in blanks):
        return OBJECT, result if result.kind == "b" else OBJECT
    if result.kind != "b":
        return result, result
    if ufunc.__name__.startswith("logical"):
        return result, result
    are_whole = all(np.asarray(x).dtype.kind in "biu" for x in blanks)
    is_mixed = are_whole and (any(map(is_weak, operands)) or np.result_type(*blanks).kind == "f")
    if is_mixed and ufunc in COMPARISONS.values() and not all(_fits(x, np.result_type(*blanks)) for x in operands):
        return np.dtype(np.int64), result  # integers compare by value
    return np.result_type(*blanks), result


def _fits(operand: Any, dtype: DType) -> bool:
    if dtype.kind not in "iu" or type(operand) is Array:
        return dtype.kind != "f"
    return type(operand) in (bool, int) and np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def apply(ufunc: np.ufunc, /, *values: Any, dtype: Any = None) -> Array:
    operands = list(map(as_operand, values))
    loop, result = _loop_of(ufunc, operands, dtype)
    tensors: list[Any] = [in_dtype(operand, loop) for operand in operands]
    formula = _BY_UFUNC[ufunc]
    if formula is _power and type(operands[1]) in (int, float):  # both libraries have shortcuts for 2 and 0.5
        tensors[1] = operands[1]
    return converting.wrapped(formula(*tensors), result)


_BY_UFUNC: dict[np.ufunc, Formula] = {getattr(np, name): formula for name, formula in FORMULAS.items()}
for _name in FORMULAS:
    _is_for_objects = _name in _ON_OBJECTS or getattr(np, _name) in COMPARISONS.values()
    follows(_name, takes_objects=_is_for_objects)(functools.partial(apply, getattr(np, _name)))


@follows("divmod")
def divmod_(a: Any, b: Any, /) -> tuple[Array, Array]:
    return apply(np.floor_divide, a, b), apply(np.remainder, a, b)


@follows("ufunc.outer")
def outer(ufunc: np.ufunc, a: Any, b: Any, /) -> Array:
    left, right = converting.as_array(a), converting.as_array(b)
    if ufunc not in _BY_UFUNC:
        raise Unsupported(f"numpy.{ufunc.__name__}.outer is not followed.")
    return apply(ufunc, left.like(left.tensor[(..., *[None] * right.ndim)]), right)
