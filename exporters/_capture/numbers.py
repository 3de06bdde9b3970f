"""Python numbers that depend on the data: a count, or the result of `.item()`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from stillgraph.exporters._capture import oracle, redirect
from stillgraph.exporters._capture.frames import owner
from stillgraph.exporters._lowering import arithmetic
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites._graph import Node, Size, scalar
from stillgraph.rewrites._sites import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def node_of(number: Any) -> Node | None:
    if issubclass(type(number), SYMBOLIC):
        return value_of(number)
    if type(number).__module__ == "numpy" and getattr(number, "ndim", 1) == 0:
        number = number.item()
    kind = next((kind for kind in _DTYPES if isinstance(number, kind)), None)
    return None if kind is None else scalar(kind(number), _DTYPES[kind])


def value_of(number: Any) -> Node:
    """The node behind a symbolic number."""
    value: Node = number.node.value
    return value


def number_of(value: Size) -> Any:
    """The Python face of a scalar node: a plain number where it is known."""
    if isinstance(value, int):
        return value
    if value.is_constant:
        return value.value.item()
    kind: Any = DataFloat if value.is_float else DataBool if value.dtype == torch.bool else DataInt
    return kind(SymbolicNode(value))


def apply(name: str, *numbers: Any) -> Any:
    with oracle.building():
        nodes = [node for node in map(node_of, numbers) if node is not None]
        return number_of(arithmetic.apply(name, *nodes)) if len(nodes) == len(numbers) else NotImplemented


class SymbolicNode:
    """What torch's C++ code and `torch.SymInt` expect behind a symbolic number."""

    expr = hint = _hint = shape_env = constant = None  # there is no sympy expression to ask

    def __init__(self, value: Node) -> None:
        self.value = value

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
            return SymbolicNode(scalar(number, _DTYPES[type(number)]))

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> SymbolicNode:
        return self

    def guard_int(self, *_: object) -> int:
        with oracle.building():
            return oracle.concrete(self.value)

    def guard_bool(self, *_: object) -> bool:
        with oracle.building():
            return oracle.decide(ops.cast(self.value, torch.bool))

    def guard_float(self, *_: object) -> float:
        if self.value.is_constant:
            return float(self.value.value)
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
        return "<depends on the data>"

    _graph_repr = str = __repr__


class _DataNumber:
    """Python's operators, on top of the torch class that lets the number into torch's functions."""

    plain: ClassVar[type]
    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance(n, int)` falls back on this, and should hold in the model's code as it does in eager.
        return type(self) if owner(sys._getframe(1).f_code.co_filename) in ("ours", "torch") else self.plain

    def __bool__(self) -> bool:
        redirect.request(("min", "max"))
        return bool(self.node.guard_bool())

    def __index__(self) -> int:
        return int(self.node.guard_int())

    def __int__(self) -> int:
        redirect.request()
        return int(apply("trunc", self).__index__())

    def __float__(self) -> float:
        redirect.request()
        return float(self.node.guard_float() if self.plain is float else self.__index__())

    def __hash__(self) -> int:
        return hash(self.node.guard_float() if self.plain is float else apply("trunc", self).__index__())

    def __round__(self, digits: int | None = None) -> Any:
        return (
            apply("round", self) if digits is None else apply("round", apply("mul", self, 10.0**digits)) / 10.0**digits
        )

    def __divmod__(self, other: Any) -> Any:
        return apply("floordiv", self, other), apply("mod", self, other)

    def __format__(self, spec: str) -> str:
        return repr(self.node)

    def __array__(self, *args: object, **kwargs: object) -> Any:
        import numpy as np

        return np.asarray(self.node.guard_float() if self.plain is float else self.__index__())


def _add_operators() -> None:
    for name in "add sub mul truediv floordiv mod pow and or xor".split():
        setattr(_DataNumber, f"__{name}__", lambda a, b, name=name: apply(name, a, b))
        setattr(_DataNumber, f"__r{name}__", lambda a, b, name=name: apply(name, b, a))
    for name in "eq ne lt le gt ge neg pos abs floor ceil trunc".split():
        setattr(_DataNumber, f"__{name}__", lambda *operands, name=name: apply(name, *operands))


_add_operators()


class DataInt(_DataNumber, torch.SymInt):
    plain = int


class DataFloat(_DataNumber, torch.SymFloat):  # type: ignore[misc]
    plain = float


class DataBool(_DataNumber, torch.SymBool):
    plain = bool
