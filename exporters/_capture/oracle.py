"""Answers a model's questions about its data, during one run along one path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from stillgraph._state.watch import unwatched
from stillgraph.exporters._capture.frames import current_site
from stillgraph.exporters._torch_private import traced_again, untraced
from stillgraph.rewrites import _ops as ops
from stillgraph.rewrites import _sizes as sizes
from stillgraph.rewrites._graph import Node, Size, as_size, current
from stillgraph.rewrites._sites import Reason, Unsupported

MAX_VALUES = 256  # of a number that Python needs as a plain int: each value is a path


@dataclass
class Oracle:
    choose: Callable[[Node], bool]  # picks a side of a condition that is still open
    facts: dict[Node, bool] = field(default_factory=dict)
    _ranges: dict[Node, tuple[int, int]] = field(default_factory=dict)

    def known(self, condition: Node) -> bool | None:
        if condition.bounds[0] == condition.bounds[1]:
            return bool(condition.bounds[0])
        if condition.op == "not":
            answer = self.known(condition.inputs[0])
            return None if answer is None else not answer
        if condition in self.facts:
            return self.facts[condition]
        subject, least, most = _as_range(condition)
        if subject in self._ranges:
            low, high = self._ranges[subject]
            if least <= low <= high <= most or high < least or most < low:
                return least <= low <= most
        return None

    def decide(self, condition: Node) -> bool:
        answer = self.known(condition)
        if answer is not None:
            return answer
        if condition.op == "not":
            return not self.decide(condition.inputs[0])
        answer = self.choose(condition)
        self._learn(condition, answer)
        return answer

    def _learn(self, condition: Node, answer: bool) -> None:
        self.facts[condition] = answer
        subject, least, most = _as_range(condition)
        low, high = self._ranges.get(subject, subject.bounds)
        if answer:
            self._ranges[subject] = max(low, least), min(high, most)
        else:
            self._ranges[subject] = (
                most + 1 if least <= low <= most else low,
                least - 1 if least <= high <= most else high,
            )

    def know_only(self, facts: Mapping[Node, bool]) -> None:
        self.facts, self._ranges = {}, {}
        for condition, answer in facts.items():
            self._learn(condition, answer)


def _as_range(condition: Node) -> tuple[Node, int, int]:
    """A condition as "this integer lies between these numbers"."""
    if condition.op in ("eq", "le", "lt") and not condition.inputs[0].is_float:
        (a, b), gap = condition.inputs, int(condition.op == "lt")
        if b.is_constant:
            return a, b.bounds[0] if condition.op == "eq" else a.bounds[0], b.bounds[0] - gap
        if a.is_constant:
            return b, a.bounds[0] + gap, a.bounds[0] if condition.op == "eq" else b.bounds[1]
    return condition, 1, 1


_ORACLE: ContextVar[Oracle | None] = ContextVar("stillgraph oracle", default=None)
_BUILDING = ContextVar("stillgraph building", default=False)
_ALREADY = contextlib.nullcontext()


def is_capturing() -> bool:
    """Whether this thread runs a model's own code for a capture."""
    return _ORACLE.get() is not None and not _BUILDING.get()


@contextlib.contextmanager
def consulting(oracle: Oracle | None) -> Iterator[None]:
    token = _ORACLE.set(oracle)
    try:
        yield
    finally:
        _ORACLE.reset(token)


def _oracle() -> Oracle:
    oracle = _ORACLE.get()
    if oracle is None:
        raise RuntimeError("This value was made during an export, and has no data outside it or in another thread.")
    return oracle


def building() -> contextlib.AbstractContextManager[None]:
    """For adding nodes from Python code that the model called."""
    return _ALREADY if _BUILDING.get() else _building()


@contextlib.contextmanager
def _building() -> Iterator[None]:
    _oracle()
    current().site = current_site()
    token = _BUILDING.set(True)
    try:
        with untraced(), unwatched():
            yield
    finally:
        _BUILDING.reset(token)


@contextlib.contextmanager
def tracing_again() -> Iterator[None]:
    """Lifts `building`."""
    token = _BUILDING.set(False)
    try:
        with traced_again():
            yield
    finally:
        _BUILDING.reset(token)


def decide(condition: Node) -> bool:
    """The side that this run takes. Another run takes the other."""
    return _oracle().decide(condition)


def concrete(size: Size) -> int:
    """A plain int for `size`, at the price of one path for each of its values."""
    size = as_size(size)
    if isinstance(size, int):
        return size
    low, high = size.bounds
    if high - low > MAX_VALUES:
        raise Unsupported(
            "Python needs a plain int here, but the number depends on the data and can take more than "
            f"{MAX_VALUES} values.",
            "Keep it a tensor, give it a small range (min(n, 10), clamp), or replace the function with a hook.",
        )
    return next((value for value in range(low, high) if decide(sizes.equal(size, value))), high)


def require(holds: Node, failure: str, kind: Literal["check", "range"] = "check") -> None:
    """Unless the scalar `holds` is true, eager raises or leaves the graph's range. The graph clears `exact` then."""
    known = _oracle().known(holds)
    if known is None:
        current().failures.append((Reason(kind, current().site, failure), ops.invert(holds)))
    elif not known and kind == "range":
        raise Unsupported(f"The graph cannot follow eager here: {failure}.")
    elif not known:
        raise AlwaysFails(failure)


class AlwaysFails(RuntimeError):
    """A check that fails whatever the data."""
