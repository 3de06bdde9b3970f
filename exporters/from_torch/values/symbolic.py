"""What torch's C++ code and `torch.SymInt` expect behind a symbolic number."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph.exporters.from_torch.control import plain_calls, text
from stillgraph.exporters.lowering import arithmetic, oracle
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.graph import Node, scalar

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class SymbolicNode:
    """What torch expects behind a symbolic number, with one of our nodes as its value."""

    expr = hint = _hint = shape_env = constant = None  # there is no sympy expression to ask

    def __init__(self, value: Node, pinned: float | None = None) -> None:
        self.value, self.pinned = value, pinned

    def is_int(self) -> bool:
        return self.value.dtype == torch.int64

    def is_float(self) -> bool:
        return self.value.is_float

    def is_bool(self) -> bool:
        return self.value.dtype == torch.bool

    def is_constant(self) -> bool:
        return self.value.is_constant

    def is_symbolic(self) -> bool:
        return not self.value.is_constant

    def is_nested_int(self) -> bool:
        return False

    has_hint = is_nested_int

    def maybe_as_int(self) -> int | None:
        return self.value.bounds[0] if self.value.is_constant else None

    def wrap_int(self, number: float) -> SymbolicNode:
        with oracle.building():
            return SymbolicNode(scalar(number, DTYPES[type(number)]))

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> SymbolicNode:
        return self

    def guard_int(self, *_: object) -> int:
        if not self.value.is_constant:
            plain_calls.avoid_plain_number(sys._getframe(1))
        with oracle.building():
            return oracle.concrete(self.value)

    def guard_bool(self, *_: object) -> bool:
        with oracle.building():
            return oracle.decide(ops.cast(self.value, torch.bool))

    def guard_float(self, *_: object) -> float:
        if self.value.is_constant:
            return float(self.value.value)
        plain_calls.avoid_plain_number(sys._getframe(1))
        raise Unsupported(
            "Python needs a plain float here, but the number depends on the data.",
            "Keep it a tensor and use torch's functions on it, or replace the function with a hook.",
        )

    int_ = guard_int
    bool_ = guard_size_oblivious = guard_bool

    def statically_known_true(self, *_: object) -> bool:
        return self.value.bounds[0] == 1

    guard_or_false = statically_known_true  # torch asks so where the general case is right for all sizes

    def guard_or_true(self, *_: object) -> bool:
        return self.value.bounds[1] == 1

    def expect_true(self, *_: object) -> bool:
        with oracle.building():
            if self.value.bounds[1]:
                oracle.require(self.value, "an operator's own check fails")
            return bool(self.value.bounds[1])

    def is_contiguous(self, *_: object) -> SymbolicNode:
        return self.wrap_bool(True)  # stand-ins claim contiguous strides

    def is_channels_last_contiguous_2d(self, *_: object) -> SymbolicNode:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d

    def sym_sum(self, parts: list[SymbolicNode]) -> SymbolicNode:
        total = parts[0]
        for part in parts[1:]:
            total = total.add(part)
        return total

    def __getattr__(self, name: str) -> Callable[..., SymbolicNode]:
        operation = name.removeprefix("sym_").removeprefix("int_").removeprefix("float_").removesuffix("_")
        operation = "pow" if operation == "pow_by_natural" else operation
        if operation not in arithmetic.OPERATIONS:
            raise AttributeError(name)

        def method(*others: SymbolicNode) -> SymbolicNode:
            with oracle.building():
                return SymbolicNode(arithmetic.apply(operation, self.value, *(other.value for other in others)))

        return method

    def __repr__(self) -> str:
        return text.PLACEHOLDER

    _graph_repr = str = __repr__
