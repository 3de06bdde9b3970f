"""Primitives that work entry by entry, on inputs that broadcast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph.rewrites.ir import bounds
from stillgraph.rewrites.ir.bounds import Range
from stillgraph.rewrites.ir.primitives.record import (
    Kernel,
    Primitive,
    Trait,
    broadcast_rows,
    from_inputs,
    same_entries,
    without_shape,
)
from stillgraph.rewrites.ir.primitives.shapes import broadcast, known_shape
from stillgraph.rewrites.ir.primitives.types import ANY, BOOL, FLOAT, INTEGER, NUMBER, OTHER, Types


def _pointwise(
    name: str, summary: str, types: Types, kernel: Kernel, traits: Trait | None = None, **rest: Any
) -> Primitive:
    return Primitive(
        name,
        summary,
        types,
        lambda node: broadcast(*map(known_shape, node.inputs)),
        without_shape(kernel),
        traits=Trait.POINTWISE | Trait.ANY_WIDTH | (traits or Trait(0)),
        rows=broadcast_rows,
        **rest,
    )


def _as_in_torch(name: str, types: Types, **rest: Any) -> Primitive:
    return _pointwise(name, "As in torch", types, getattr(torch, name), **rest)


def _logical(name: str, types: Types, **rest: Any) -> Primitive:
    return _pointwise(name, "Logic", types, getattr(torch, f"logical_{name}"), **rest)


def _activation(name: str, *attrs: str) -> Primitive:
    def kernel(x: Tensor, **settings: float) -> Tensor:
        result: Tensor = getattr(F, name)(x, *settings.values())
        return result

    return _pointwise(name, "As in torch", _OF_FLOAT, kernel, attrs=attrs)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _rounding_error(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    exact = a.double() * b.double() + c.double()
    return exact - exact.float().double()


def _of_common_bits(*given: Range) -> Range | None:
    highs = [high for low, high in given if low >= 0]
    return (0, min(highs)) if highs else None


_OF_FLOAT, _OF_NUMBER = Types((FLOAT,), FLOAT), Types((NUMBER,), NUMBER)
_OF_NUMBERS, _OF_INTEGERS = Types((NUMBER, NUMBER), NUMBER), Types((INTEGER, INTEGER), INTEGER)
_OF_BOOLS, _OF_ANY, _COMPARISON = Types((BOOL, BOOL), BOOL), Types((ANY, ANY), ANY), Types((ANY, ANY), BOOL)
_least = from_inputs(lambda a, b: (min(a[0], b[0]), min(a[1], b[1])))
_greatest = from_inputs(lambda a, b: (max(a[0], b[0]), max(a[1], b[1])))

ADD = _as_in_torch(
    "add",
    _OF_NUMBERS,
    traits=Trait.COMMUTATIVE | Trait.MONOTONIC,
    neutral=0,
    bounds=from_inputs(lambda a, b: (a[0] + b[0], a[1] + b[1])),
)
SUB = _as_in_torch("sub", _OF_NUMBERS, neutral=0, bounds=from_inputs(lambda a, b: (a[0] - b[1], a[1] - b[0])))
MUL = _as_in_torch("mul", _OF_NUMBERS, traits=Trait.COMMUTATIVE, neutral=1, bounds=from_inputs(bounds.times))
POW = _as_in_torch("pow", _OF_NUMBERS, neutral=1)
FMOD = _as_in_torch("fmod", _OF_NUMBERS)
DIV = _pointwise(
    "div",
    "Division, which truncates integers",
    _OF_NUMBERS,
    _divide,
    neutral=1,
    bounds=from_inputs(lambda a, b: (a[0] // b[1], a[1] // b[0]) if a[0] >= 0 and b[0] > 0 else None),
)
MOD = _pointwise(
    "mod",
    "The remainder, with the divisor's sign",
    _OF_INTEGERS,
    torch.remainder,
    bounds=from_inputs(lambda a, b: (0, b[1] - 1) if b[0] > 0 else None),
)
MINIMUM = _as_in_torch("minimum", _OF_ANY, bounds=_least)
MAXIMUM = _as_in_torch("maximum", _OF_ANY, bounds=_greatest)
BITWISE_AND = _as_in_torch("bitwise_and", _OF_INTEGERS, bounds=from_inputs(_of_common_bits))
BITWISE_OR = _as_in_torch("bitwise_or", _OF_INTEGERS)
BITWISE_XOR = _as_in_torch("bitwise_xor", _OF_INTEGERS)

EQ = _as_in_torch(
    "eq",
    _COMPARISON,
    bounds=from_inputs(lambda a, b: (int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1]))),
)
LT = _as_in_torch("lt", _COMPARISON, bounds=from_inputs(lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1]))))
LE = _as_in_torch("le", _COMPARISON, bounds=from_inputs(lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1]))))
AND = _logical("and", _OF_BOOLS, traits=Trait.COMMUTATIVE, neutral=True, bounds=_least)
OR = _logical("or", _OF_BOOLS, traits=Trait.COMMUTATIVE, neutral=False, bounds=_greatest)
XOR = _logical("xor", _OF_BOOLS)
NOT = _logical("not", Types((BOOL,), BOOL), bounds=from_inputs(lambda x: (1 - x[1], 1 - x[0])))
WHERE = _as_in_torch("where", Types((BOOL, ANY, ANY), ANY), bounds=from_inputs(lambda _, a, b: bounds.union(a, b)))
CAST = _pointwise(
    "cast",
    "The same values in another dtype",
    Types((OTHER,), ANY),
    lambda x: x,
    bounds=lambda node: None if node.dtype == torch.bool else same_entries(node),
)

NEG = _as_in_torch("neg", _OF_NUMBER, bounds=from_inputs(lambda x: (-x[1], -x[0])))
ABS = _as_in_torch("abs", _OF_NUMBER, bounds=from_inputs(lambda x: (0, max(-x[0], x[1]))))
RELU = _as_in_torch("relu", _OF_NUMBER, bounds=from_inputs(lambda x: (max(x[0], 0), max(x[1], 0))))
SIGN = _as_in_torch("sign", _OF_NUMBER)
CLIP = _pointwise(
    "clip", "Clamps between two numbers", _OF_FLOAT, lambda x, low, high: x.clamp(low, high), attrs=("low", "high")
)
EXP = _as_in_torch("exp", _OF_FLOAT)
LOG = _as_in_torch("log", _OF_FLOAT)
SQRT = _as_in_torch("sqrt", _OF_FLOAT)
RECIPROCAL = _as_in_torch("reciprocal", _OF_FLOAT)
SIN = _as_in_torch("sin", _OF_FLOAT)
COS = _as_in_torch("cos", _OF_FLOAT)
TAN = _as_in_torch("tan", _OF_FLOAT)
ASIN = _as_in_torch("asin", _OF_FLOAT)
ACOS = _as_in_torch("acos", _OF_FLOAT)
ATAN = _as_in_torch("atan", _OF_FLOAT)
SINH = _as_in_torch("sinh", _OF_FLOAT)
COSH = _as_in_torch("cosh", _OF_FLOAT)
ASINH = _as_in_torch("asinh", _OF_FLOAT)
ACOSH = _as_in_torch("acosh", _OF_FLOAT)
ATANH = _as_in_torch("atanh", _OF_FLOAT)
TANH = _as_in_torch("tanh", _OF_FLOAT)
ERF = _as_in_torch("erf", _OF_FLOAT)
SIGMOID = _as_in_torch("sigmoid", _OF_FLOAT)
FLOOR = _as_in_torch("floor", _OF_FLOAT)
CEIL = _as_in_torch("ceil", _OF_FLOAT)
ROUND = _as_in_torch("round", _OF_FLOAT)
HARDSIGMOID = _activation("hardsigmoid")
HARDSWISH = _activation("hardswish")
LEAKY_RELU = _activation("leaky_relu", "slope")
ELU = _activation("elu", "alpha")
ROUNDING_ERROR = _pointwise(
    "rounding_error",
    "What is lost when `a * b + c` is rounded once, to float32",
    Types((FLOAT, FLOAT, FLOAT), FLOAT),
    _rounding_error,
)

QUANTIZE = _pointwise(
    "quantize",
    "The nearest level, for a scale and a zero",
    Types((FLOAT, FLOAT), INTEGER),
    lambda x, scale, zero, lowest, highest: ((x / scale).round() + zero).clamp(lowest, highest),
    attrs=("zero", "lowest", "highest"),
    is_foldable=False,
)
DEQUANTIZE = _pointwise(
    "dequantize",
    "The value of a level",
    Types((INTEGER, FLOAT), FLOAT),
    lambda levels, scale, zero: (levels.float() - zero) * scale,
    attrs=("zero",),
    is_foldable=False,
)
