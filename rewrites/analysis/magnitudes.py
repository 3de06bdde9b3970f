"""How large a float can be, where weights and integers alone decide that. It spares the tests for an overflow."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir import sizes
from stillgraph.rewrites.ir.graph import Node, current
from stillgraph.rewrites.ir.primitives.record import Trait

_MODERATE = 1e14  # float32 holds the sum of 2^31 squares of this
_ROUNDING = 1.01
_NO_LARGER = (prims.NEG, prims.ABS, prims.RELU, prims.TRIM, prims.CAST)
_CHOOSING = (prims.CONCAT, prims.PAD, prims.WHERE, prims.BRANCH, prims.MINIMUM, prims.MAXIMUM)
_WITHIN_ONE = (prims.SOFTMAX, prims.SIGMOID, prims.TANH, prims.ERF, prims.SIN, prims.COS)
_MAKING_NAN = (prims.LAYER, *_WITHIN_ONE)


class Magnitude(NamedTuple):
    """No entry but a NaN is farther from 0 than `largest`."""

    largest: float
    may_be_nan: bool

    @property
    def is_moderate(self) -> bool:
        return self.largest <= _MODERATE

    @property
    def is_finite(self) -> bool:
        """And moderate."""
        return self.is_moderate and not self.may_be_nan


_UNKNOWN = Magnitude(math.inf, True)


def magnitude(x: Node) -> Magnitude:
    def within_its_dtype() -> Magnitude:
        found = _magnitude(x)
        return found if not x.is_float or found.largest * _ROUNDING < torch.finfo(x.dtype).max else _UNKNOWN

    known: Magnitude = current().analysed.get((magnitude, x), within_its_dtype)
    return known


def sources_of_nan(values: Iterable[Node]) -> list[Node]:
    """For values that are moderate: the last norms and the like behind them. They have no NaN unless those do."""
    found, todo = dict[Node, None](), list(values)
    while todo:
        if (x := todo.pop()) not in found and magnitude(x).may_be_nan:
            found[x] = None
            todo += () if x.op in _MAKING_NAN else x.inputs
    return [x for x in found if x.op in _MAKING_NAN]


def note_no_nan(softmax: Node) -> None:
    """For one that has no NaN while `exact` is true: each row has a finite entry, and beside those only -inf."""
    current().analysed.known[magnitude, softmax] = Magnitude(_ROUNDING, False)


def _magnitude(x: Node) -> Magnitude:
    if not x.is_float:
        return Magnitude(float(max(map(abs, x.bounds))), False)
    if x.is_constant:
        ends = [abs(float(end)) for end in x.value.aminmax()] if x.value.numel() else [0.0]
        return _UNKNOWN if any(map(math.isnan, ends)) else Magnitude(max(ends), False)
    if x.op in _WITHIN_ONE and not x.attrs.get("log"):
        return Magnitude(_ROUNDING, not magnitude(x.inputs[0]).is_finite)
    if x.has(Trait.MOVING) or x.op in _NO_LARGER:
        return magnitude(x.inputs[0])
    if x.op is prims.LAYER and x.attrs["name"] == "layer_norm" and x.attrs["eps"] > 0:
        given = list(map(magnitude, x.inputs))
        largest = math.sqrt(math.prod(x.inputs[1].dims)) * given[1].largest + given[2].largest
        return Magnitude(largest, not all(each.is_finite for each in given))
    if x.op is prims.DIV and x.inputs[1].is_constant and x.inputs[1].value.numel():
        least, dividend = float(x.inputs[1].value.abs().min()), magnitude(x.inputs[0])
        return dividend._replace(largest=dividend.largest / least) if least > 0 else _UNKNOWN
    return _of_operands(x) if x.op in (*_CHOOSING, prims.ADD, prims.SUB, prims.MUL, prims.MATMUL) else _UNKNOWN


def _adds_up_to_one(rows: Node) -> bool:
    return rows.op is prims.SOFTMAX and rows.attrs == {"axis": rows.rank - 1, "log": False}


def _of_operands(x: Node) -> Magnitude:
    operands = []
    for given in sorted((y for y in x.inputs if y.is_float), key=lambda y: y.is_constant):  # weights are slow to read
        operands.append(magnitude(given))
        if operands[-1] == _UNKNOWN:
            return _UNKNOWN
    largest = [operand.largest for operand in operands]
    if x.op in _CHOOSING or x.op in (prims.ADD, prims.SUB):
        found = max(largest) if x.op in _CHOOSING else sum(largest)
    else:
        found = math.prod(largest) * (
            1 if x.op is prims.MUL or _adds_up_to_one(x.inputs[0]) else sizes.high(x.inputs[0].shape[-1])
        )
    return Magnitude(found, any(operand.may_be_nan for operand in operands))
