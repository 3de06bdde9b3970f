"""Estimates how large a size can be that comes from clipped floats, such as a box's width.

The estimate ignores NaN and rounding, so whoever relies on it also checks it in the graph.
"""

from __future__ import annotations

import itertools
import math
import operator

from stillgraph.exporters.lowering.oracle import require
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.planning.limits import CHEAP_SLOTS

Interval = tuple[float, float]
_ANY: Interval = (-math.inf, math.inf)
_ON_ENDS = {prims.ADD: operator.add, prims.SUB: operator.sub, prims.MUL: operator.mul, prims.DIV: operator.truediv}


def _around(values: list[float]) -> Interval:
    return _ANY if any(map(math.isnan, values)) else (min(values, default=0), max(values, default=0))


class Intervals:
    def __init__(self) -> None:
        self._of = Memo().remembering(self._estimate)

    def bounded(self, size: Size) -> Size:
        """`size`, with bounds that spare it a capacity from the samples."""
        if isinstance(size, int) or max(map(abs, size.bounds)) <= CHEAP_SLOTS:
            return size
        low, high = self._of(size)
        if max(-low, high) > CHEAP_SLOTS:
            return size
        least, most = math.floor(low), math.ceil(high)
        require(ops.both(sizes.less_equal(least, size), sizes.less_equal(size, most)), "a size comes from NaN", "range")
        return sizes.minimum(sizes.maximum(size, least), most)

    def _estimate(self, x: Node) -> Interval:
        if x.is_constant:
            return _around([float(end) for end in x.value.aminmax()] if x.value.numel() else [])
        low, high = self._from_inputs(x)
        return (low, high) if x.is_float else (max(low, x.bounds[0]), min(high, x.bounds[1]))

    def _from_inputs(self, x: Node) -> Interval:
        if x.op is prims.CLIP:
            return _around([min(max(end, x.attrs["low"]), x.attrs["high"]) for end in self._of(x.inputs[0])])
        if x.has(Trait.MOVING) or x.op is prims.SIZE:
            return _around([*self._of(x.inputs[0]), *([0] if x.op is prims.SIZE else [])])
        if x.op in (prims.CAST, prims.FLOOR, prims.CEIL, prims.ROUND):
            low, high = self._of(x.inputs[0])
            return low - low % 1 if math.isfinite(low) else low, high + -high % 1 if math.isfinite(high) else high
        if x.op in (prims.CONCAT, prims.WHERE, prims.BRANCH):
            return _around([end for y in x.inputs[x.op is not prims.CONCAT :] for end in self._of(y)])
        if x.op in (prims.MINIMUM, prims.MAXIMUM):
            lows, highs = zip(*map(self._of, x.inputs), strict=True)
            return (min(lows), min(highs)) if x.op is prims.MINIMUM else (max(lows), max(highs))
        if x.op is prims.POLYNOMIAL:
            terms = [self._term(x, *term) for term in x.attrs["terms"]]
            return _around([sum(ends) for ends in zip(*terms, strict=True)])
        if x.op in _ON_ENDS:
            a, b = map(self._of, x.inputs)
            is_wild = x.op is prims.DIV and b[0] <= 0 <= b[1]
            return _ANY if is_wild else _around([_ON_ENDS[x.op](*pair) for pair in itertools.product(a, b)])
        return _ANY

    def _term(self, polynomial: Node, coefficient: int, factors: tuple[int, ...]) -> Interval:
        corners = itertools.product(*(self._of(polynomial.inputs[place]) for place in factors))
        return _around([coefficient * math.prod(corner) for corner in corners])
