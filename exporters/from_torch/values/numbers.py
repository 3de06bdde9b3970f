"""Python numbers that depend on the data: a count, or the result of `.item()`.

What has no symbolic form is done on a plain number, with one path for each value that it can take.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, ClassVar

import numpy as np
import torch

from stillgraph._base import scoped
from stillgraph._python.frames import Frame
from stillgraph.exporters.from_torch.control import caches, entries, loops, redirect, text
from stillgraph.exporters.from_torch.control.entries import Entries, entry
from stillgraph.exporters.from_torch.values.following import NumPy
from stillgraph.exporters.from_torch.values.stand_ins import (
    ADOPTED,
    StandIn,
    StateBuilder,
    apparent_class,
    is_asked_by_model,
    undisguised,
)
from stillgraph.exporters.from_torch.values.symbolic import DTYPES, SymbolicNode
from stillgraph.exporters.lowering import arithmetic, oracle
from stillgraph.rewrites.ir.graph import Node, Size, scalar

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# NumPy's scalars for which there are stand-ins, each with the kind of Python number that its node is.
NUMPY_KINDS: dict[type, type] = {
    np.dtype(code).type: {"b": bool, "f": float}.get(np.dtype(code).kind, int) for code in "?bBhHiIlLqQefd"
}
# The others, such as `math.sqrt` and `int`, give Python's own numbers.
_NUMPY_OPERATORS = set(
    "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and or xor lshift rshift".split()
)


def is_symbolic(value: Any) -> bool:
    return issubclass(type(value), SYMBOLIC)


def node_of(number: Any) -> Node | None:
    """None for what is no bool, float or int of 64 bits."""
    if is_symbolic(number):
        return value_of(number)
    kind = NUMPY_KINDS.get(type(number)) or next((kind for kind in DTYPES if isinstance(number, kind)), None)
    if kind is None or (kind is int and not arithmetic.fits_int64(int(number), int(number))):
        return None
    return scalar(kind(number), DTYPES[kind])


def value_of(number: Any) -> Node:
    """The node behind a symbolic number."""
    value: Node = number.node.value
    return value


def settled(value: Any) -> Any:
    """The plain number for a stand-in that has been hashed. Anything else is left as it is."""
    pinned = value.node.pinned if is_symbolic(value) else None
    return value if pinned is None else pinned


def replace_value(number: Any, value: Node) -> None:
    number.node = SymbolicNode(value)


def number_of(value: Size) -> Any:
    """The Python face of a scalar node: a plain number where it is known."""
    if isinstance(value, int):
        return value
    if value.is_constant:
        with oracle.building():
            return value.value.item()
    return _holding(value)


def _holding(value: Node) -> Any:
    kind: Any = DataFloat if value.is_float else DataBool if value.dtype == torch.bool else DataInt
    return kind(SymbolicNode(value))


def stand_in_for(number: Any) -> Any:
    """A new one, also for a plain number."""
    value = node_of(number)
    assert value is not None
    return scoped.get(NumPy).scalar(value, kind) if (kind := numpy_kind(number)) else _holding(value)


def of_kind(number: Any, kind: type) -> Any:
    """A Python number as that scalar of NumPy's, which must be able to hold it. Any other `kind` changes nothing."""
    if kind not in NUMPY_KINDS:
        return number
    return scoped.get(NumPy).scalar(value_of(number), kind) if is_symbolic(number) else kind(number)


def as_python(number: Any) -> Any:
    """What `item()` gives of a scalar of NumPy's."""
    if not isinstance(number, np.generic):
        return _holding(value_of(number)) if numpy_kind(number) else number
    return number.item()


def adopted(result: Any) -> Any:
    """torch hands numbers back in its own classes, which pass for no `int`."""
    if type(result) in (tuple, torch.Size) and any(map(is_symbolic, result)):
        return type(result)(map(adopted, result))
    return number_of(value_of(result)) if is_symbolic(result) else result


def plain(number: Any) -> Any:
    if not is_symbolic(number):
        return number
    node = number.node
    found = node.guard_float() if node.is_float() else node.guard_bool() if node.is_bool() else node.guard_int()
    return kind(found) if (kind := numpy_kind(number)) else found


@entry
def apply(name: str, *operands: Any) -> Any:
    """Python's operator or `math` function `name`."""
    if name == "eq" and scoped.find(Entries) is None and not any(is_symbolic(settled(operand)) for operand in operands):
        return operator.eq(*map(settled, operands))  # keys are compared when a run's changes are listed
    if any(numpy_kind(x) or isinstance(x, np.ndarray) for x in operands):
        if name in _NUMPY_OPERATORS:
            return scoped.get(NumPy).operate(name, *operands)
        operands = tuple(map(as_python, operands))
    if not all(is_symbolic(operand) or isinstance(operand, Number) for operand in operands):
        return NotImplemented
    with oracle.building():
        nodes = [node for node in map(node_of, operands) if node is not None]
        if len(nodes) == len(operands) and not arithmetic.needs_plain_ints(name, nodes):
            return number_of(arithmetic.apply(name, *nodes))
    is_float = name == "truediv" or any(issubclass(type(x), (float, torch.SymFloat)) for x in operands)
    if is_float and any(type(operand) is int and not arithmetic.fits_int64(operand, operand) for operand in operands):
        return apply(name, *(float(operand) if type(operand) is int else operand for operand in operands))
    return _plainly(name, operands)


def _plainly(name: str, operands: tuple[Any, ...]) -> Any:
    builtins: dict[str, Any] = {"min": min, "max": max, "round": round, "float": float}
    function = builtins.get(name) or getattr(operator, f"__{name}__", None) or getattr(math, name)
    return function(*map(plain, operands))


def numpy_kind(number: Any) -> Any:
    """The class that it has in eager, if it is a scalar of NumPy's."""
    kind = undisguised(type(number)) if is_symbolic(number) else type(number)
    return kind if kind in NUMPY_KINDS else None


class _DataNumber(StandIn):
    """Python's operators, on top of the torch class that lets the number into torch's functions."""

    plain: ClassVar[type] = Number
    node: Any

    __class__ = apparent_class
    __array_priority__ = 1  # NumPy's scalars then leave `scalar * n` to us

    def describe_in(self, state: StateBuilder) -> Sequence[Any]:
        state.add_key(id(type(self)))
        if (number := settled(self)) is not self:
            return (number,)
        state.add_value(value_of(self), functools.partial(replace_value, self))
        return ()

    def held_items(self) -> list[Any]:
        return []

    def saved(self) -> Callable[[], None]:
        return functools.partial(setattr, self, "node", self.node)

    @entry
    def __bool__(self) -> bool:
        redirect.request(("min", "max"))
        return bool(self.node.guard_bool())

    @entry
    def __int__(self) -> int:
        redirect.request()
        scoped.get(NumPy).divert(value_of(self))
        return int(plain(apply("trunc", self)))

    @entry
    def __float__(self) -> float:
        redirect.request()
        scoped.get(NumPy).divert(value_of(self))
        return float(plain(self))

    @entry
    def __hash__(self) -> int:
        """A dict or a set keeps the hash, so from now on no join may give this number another value."""
        caches.keep_out_of_caches(self)
        if self.node.pinned is None:
            number = plain(as_python(self))
            with oracle.building():
                self.node = SymbolicNode(scalar(number, value_of(self).dtype), pinned=number)
        return hash(self.node.pinned)

    @entry
    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return apply("round", self)
        if not value_of(self).is_float:
            return +self if digits >= 0 else round(plain(self), digits)  # type: ignore[operator]
        return apply("round_to", self, digits)

    def __divmod__(self, other: Any) -> Any:
        return apply("floordiv", self, other), apply("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return apply("floordiv", other, self), apply("mod", other, self)

    @entry
    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return apply("pow", self, other) if modulus is None else pow(*map(plain, (self, other, modulus)))

    @entry
    def __repr__(self) -> str:
        if self.node.pinned is not None:
            return repr(plain(self))
        return text.PLACEHOLDER if text.is_only_logged() else repr(self._for_text())

    @entry
    def __format__(self, spec: str) -> str:
        return text.PLACEHOLDER if text.is_only_logged() else format(self._for_text(), spec)

    def _for_text(self) -> Any:
        value = value_of(self)
        if value.is_float or value.bounds[1] - value.bounds[0] > oracle.MAX_VALUES:
            raise text.refusal()
        return plain(self)

    @entry
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        scoped.get(NumPy).divert(value_of(self))
        return np.asarray(plain(self), dtype)

    @entry
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain, (plain(self),)

    def __copy__(self, *_: Any) -> Any:
        return self

    __deepcopy__ = __copy__

    def __getattr__(self, name: str) -> Any:
        """As `bit_length` or `is_integer`."""
        if not hasattr(self.plain, name) or name.startswith("__") or not is_asked_by_model():
            raise AttributeError(f"{self.plain.__name__!r} object has no attribute {name!r}")
        return self if name == "real" else entry(lambda number: getattr(plain(number), name))(self)


class _DataWhole(_DataNumber):
    @entry
    def __index__(self) -> int:
        if entries.is_void():  # NumPy swallows what is raised here, and asks again until its stack overflows
            return 0
        frame = Frame.of(call.caller) if (call := entries.current()) else None
        if frame and frame.is_testing_truth:  # it is what a container's `__len__` gave, and only its sign is read
            return 1 if apply("gt", self, 0) else -1 if apply("lt", self, 0) else 0
        scoped.get(NumPy).divert(value_of(self))
        return int(plain(self))


def _add_operators() -> None:
    for kind, names in ((_DataNumber, "add sub mul truediv floordiv mod"), (_DataWhole, "and or xor lshift rshift")):
        for name in names.split():
            setattr(kind, f"__{name}__", lambda a, b, name=name: apply(name, a, b))
            setattr(kind, f"__r{name}__", lambda a, b, name=name: apply(name, b, a))
    for name in "eq ne lt le gt ge neg pos abs floor ceil trunc".split():
        setattr(_DataNumber, f"__{name}__", lambda *operands, name=name: apply(name, *operands))
    setattr(_DataNumber, "__rpow__", lambda a, b: apply("pow", b, a))  # noqa: B010
    setattr(_DataWhole, "__invert__", lambda a: apply("sub", -1, a))  # noqa: B010


_add_operators()


class DataInt(_DataWhole, torch.SymInt):
    plain = int


class DataFloat(_DataNumber, torch.SymFloat):  # type: ignore[misc]
    plain = float

    def is_integer(self) -> Any:
        return apply("is_integer", self)


class DataBool(_DataWhole, torch.SymBool):
    plain = bool


ADOPTED.update(dict.fromkeys(SYMBOLIC, _DataNumber))


def are_identical(a: Any, b: Any) -> bool:
    """`a is b`. Python has one object for each truth value, and for each small int."""
    a, b = undisguised(a), undisguised(b)
    if a is b or not (is_symbolic(a) or is_symbolic(b)):
        return a is b
    kind = undisguised(type(a))
    if kind is not undisguised(type(b)) or kind not in (bool, int, np.bool_):
        return False
    return bool(a == b) and (kind is not int or (bool(a >= -5) and bool(a <= 256)))


def counting(length: Any) -> Iterator[int]:
    """0, 1, 2 and so on, below a `length` that may depend on the data. Each turn is a branch."""
    if is_symbolic(length):
        with oracle.building():
            known = oracle.assumed(value_of(length))
        length = length if known is None else known
    done = 0
    while done < length:
        if is_symbolic(length):
            loops.begin_counted_turn(done + 1, value_of(length).bounds[1])
        yield done
        done += 1
