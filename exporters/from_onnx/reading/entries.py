"""Sees the entries of a small tensor one by one, so that arithmetic on shapes becomes arithmetic on sizes.

Before: `gather(concat(n, 4), 1) * 2`. After: `8`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT, UNBOUNDED, of_dtype
from stillgraph.rewrites.ir.deep import Memo
from stillgraph.rewrites.ir.graph import Node, Size, as_size, constant
from stillgraph.rewrites.ir.primitives.record import Primitive

MOST_ENTRIES = 32


def _number(condition: Node) -> Size:
    return as_size(ops.cast(condition, torch.int64))


def _truth(number: Size) -> Node:
    return ops.cast(sizes.node(number), torch.bool)


def _quotient(a: Size, b: Size) -> Size:
    if sizes.low(a) >= 0 and sizes.low(b) > 0:
        return sizes.floor_div(a, b)
    return as_size(ops.div(sizes.node(a), sizes.node(b)))


_ON_SIZES: dict[Primitive, Callable[..., Size]] = {
    prims.ADD: sizes.add,
    prims.SUB: sizes.sub,
    prims.MUL: sizes.mul,
    prims.DIV: _quotient,
    prims.MINIMUM: sizes.minimum,
    prims.MAXIMUM: sizes.maximum,
    prims.NEG: lambda a: sizes.mul(a, -1),
    prims.EQ: lambda a, b: _number(sizes.equal(a, b)),
    prims.LT: lambda a, b: _number(sizes.less(a, b)),
    prims.LE: lambda a, b: _number(sizes.less_equal(a, b)),
    prims.WHERE: lambda holds, a, b: sizes.choose(_truth(holds), a, b),
    prims.BRANCH: lambda holds, a, b: sizes.choose(_truth(holds), a, b, prims.BRANCH),
}
_REDUCING = {"sum": sizes.add, "prod": sizes.mul, "min": sizes.minimum, "max": sizes.maximum}
_MOVING = (prims.RESHAPE, prims.EXPAND, prims.SLICE, prims.PERMUTE, prims.CONCAT)


def is_small(x: Node) -> bool:
    return not x.is_float and x.is_static and math.prod(x.dims) <= MOST_ENTRIES


def vector_of(entries: list[Size]) -> Node:
    return ops.stack(list(map(sizes.node, entries)), 0) if entries else ops.full([0], 0, torch.int64)


class SizeFinder:
    def __init__(self) -> None:
        self._traced = Memo().remembering(self._trace)

    def of(self, x: Node) -> list[Size]:
        """Of a static tensor of integers, flattened."""
        if x.is_constant:
            return list(map(int, x.value.flatten().tolist()))
        found = self._traced(x) if is_small(x) else None
        flat = ops.flatten(x)
        return found or [as_size(ops.cast(ops.pick(flat, 0, at), torch.int64)) for at in range(flat.dims[0])]

    def simplified(self, x: Node) -> Node:
        """A constant if all entries are known, and a size's own node if there is one entry that cannot overflow."""
        if x.is_constant or not is_small(x) or not (found := self._traced(x)):
            return x
        if all(isinstance(entry, int) for entry in found):
            return constant(torch.tensor(found).to(x.dtype).reshape(x.dims))
        is_bounded = len(found) == 1 and max(-sizes.low(found[0]), sizes.high(found[0])) < UNBOUNDED
        return (
            ops.reshape(ops.cast(sizes.node(found[0]), x.dtype), x.dims) if is_bounded and x.dtype != torch.bool else x
        )

    def _trace(self, x: Node) -> list[Size] | None:
        """None where nothing is gained over reading the tensor."""
        found = self._from_inputs(x)
        least, most = of_dtype(x.dtype)
        return found if found and all(least <= sizes.low(n) and sizes.high(n) <= most for n in found) else None

    def _from_inputs(self, x: Node) -> list[Size] | None:
        source = x.inputs[0] if x.inputs else x
        if x.op is prims.IOTA:
            return list(range(x.dims[0]))
        if x.op is prims.REDUCE and x.attrs["kind"] == "sum" and math.prod(x.dims) == 1 and _is_mask(source):
            return [ops.count(ops.flatten(source.inputs[0]))]
        if x.op is prims.CAST and source.op is prims.CAST and source.dtype in (torch.float32, torch.float64):
            whole = source.inputs[0]
            is_kept = is_small(whole) and max(map(abs, whole.bounds)) < EXACT_IN_FLOAT and x.dtype != torch.bool
            return self.of(whole) if is_kept else None
        if not x.inputs or not all(map(is_small, x.inputs)):
            return None
        if x.op is prims.CAST:
            return [_number(_truth(n)) if x.dtype == torch.bool else n for n in self.of(source)]
        if x.op is prims.REDUCE and math.prod(x.dims) == 1:
            return [functools.reduce(_REDUCING[x.attrs["kind"]], self.of(source))]
        if x.op in _ON_SIZES and all(given.shape == x.shape or x.op is not prims.BRANCH for given in x.inputs[1:]):
            columns = [self._at(given, _places(given).expand(x.dims)) for given in x.inputs]
            return [_ON_SIZES[x.op](*row) for row in zip(*columns, strict=True)]
        return self._moved(x)

    def _moved(self, x: Node) -> list[Size] | None:
        """The operator runs on the places of its inputs' entries."""
        source, *others = x.inputs
        if x.op is prims.GATHER and others[0].is_constant and others[0].bounds[0] >= 0:
            is_within = others[0].bounds[1] < source.dims[x.attrs["axis"]]
            return self._at(source, _run(x, [_places(source), others[0].value])) if is_within else None
        if x.op not in _MOVING:
            return None
        table: list[Size] = []
        places = []
        for given in x.inputs:
            places.append(_places(given) + len(table))
            table += self.of(given)
        return [table[at] for at in _run(x, places).flatten().tolist()]

    def _at(self, x: Node, places: torch.Tensor) -> list[Size]:
        entries = self.of(x)
        return [entries[at] for at in places.flatten().tolist()]


def _is_mask(x: Node) -> bool:
    return x.op is prims.CAST and x.inputs[0].dtype == torch.bool


def _places(x: Node) -> torch.Tensor:
    return torch.arange(math.prod(x.dims)).reshape(x.dims)


def _run(x: Node, places: list[torch.Tensor]) -> torch.Tensor:
    assert x.op.kernel is not None
    result: torch.Tensor = x.op.kernel(list(x.dims), *places, **x.attrs)
    return result
