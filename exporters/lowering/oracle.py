"""Answers the questions of a model, or of a lowering, about the data, along one path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stillgraph._base import scoped
from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind, Reason, Unsupported
from stillgraph._heap.watch import unwatched
from stillgraph._python.origins import current_line
from stillgraph._torch.private import traced_again, untraced
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, at, current

MAX_VALUES = 256  # of a number that Python needs as a plain int: each value is a path


@dataclass
class Oracle:
    """What is known of the data on the present path, and the checks that the path has met."""

    choose: Callable[[Node], bool]  # picks a side of a condition that is still open
    on_repeat: Callable[[], object]  # a question about the data whose answer this path knows
    assumed: Callable[[Node], int | None] = lambda node: None  # the value of a number that is outside the data
    on_fact: Callable[[Mapping[Node, bool]], None] = lambda facts: None
    line: Callable[[], SourceLine] = lambda: current().line  # that a check is blamed on
    is_building: bool = True  # our own code runs, and not a model's
    facts: dict[Node, bool] = field(default_factory=dict)
    failures: list[tuple[Reason, Node]] = field(default_factory=list)  # of the checks since the last point
    _ranges: dict[Node, tuple[int, int]] = field(default_factory=dict)

    def known(self, condition: Node) -> bool | None:
        if condition.bounds[0] == condition.bounds[1]:
            return bool(condition.bounds[0])
        if condition.op is prims.NOT:
            answer = self.known(condition.inputs[0])
            return None if answer is None else not answer
        if condition in self.facts:
            return self.facts[condition]
        subject, least, most = sizes.as_range(condition)
        if subject in self._ranges:
            low, high = self._ranges[subject]
            if least <= low <= high <= most or high < least or most < low:
                return least <= low <= most
        return None

    def range_of(self, number: Node) -> tuple[int, int]:
        """On this path."""
        return self._ranges.get(number, number.bounds)

    def decide(self, condition: Node) -> bool:
        answer = self.known(condition)
        if answer is not None:
            if condition.bounds[0] != condition.bounds[1]:
                self.on_repeat()
            return answer
        if (assumed := self.assumed(condition)) is not None:
            return bool(assumed)
        if condition.op is prims.NOT:
            return not self.decide(condition.inputs[0])
        answer = self.choose(condition)
        self._learn(condition, answer)
        self.on_fact(self.facts)
        return answer

    def _learn(self, condition: Node, answer: bool) -> None:
        self.facts[condition] = answer
        subject, least, most = sizes.as_range(condition)
        low, high = self.range_of(subject)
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


_ALREADY = contextlib.nullcontext()


def is_capturing() -> bool:
    """Whether this thread runs a model's own code for a capture."""
    oracle = scoped.find(Oracle)
    return oracle is not None and not oracle.is_building


def building() -> contextlib.AbstractContextManager[None]:
    """For adding nodes from Python code that the model called."""
    oracle = scoped.get(Oracle)
    return _ALREADY if oracle.is_building else _building(oracle)


@contextlib.contextmanager
def _building(oracle: Oracle) -> Iterator[None]:
    oracle.is_building = True
    try:
        with untraced(), unwatched(), at(current_line()):
            yield
    finally:
        oracle.is_building = False


@contextlib.contextmanager
def tracing_again() -> Iterator[None]:
    """Lifts `building`."""
    oracle = scoped.get(Oracle)
    was_building, oracle.is_building = oracle.is_building, False
    try:
        with traced_again():
            yield
    finally:
        oracle.is_building = was_building


def decide(condition: Node) -> bool:
    """The side that this run takes. Another run takes the other."""
    return scoped.get(Oracle).decide(condition)


def assumed(number: Node) -> int | None:
    return scoped.get(Oracle).assumed(number)


def concrete(size: Size) -> int:
    """A plain int for `size`, at the price of one path for each of its values."""
    size = as_size(size)
    if isinstance(size, int):
        return size
    if (value := assumed(size)) is not None:
        return value
    low, high = size.bounds if size.bounds[1] - size.bounds[0] <= MAX_VALUES else scoped.get(Oracle).range_of(size)
    if high - low > MAX_VALUES:
        raise Unsupported(
            "Python needs a plain int here, but the number depends on the data and can take more than "
            f"{MAX_VALUES} values.",
            "Keep it a tensor, give it a small range (min(n, 10), clamp), or replace the function with a hook.",
        )
    return next((value for value in range(low, high) if decide(sizes.equal(size, value))), high)


def require(holds: Node, failure: str, kind: Literal["check", "range"] = "check") -> None:
    """Unless the scalar `holds` is true, eager raises or leaves the graph's range. The graph clears `exact` then."""
    oracle = scoped.get(Oracle)
    known = oracle.known(holds)
    if known is None:
        oracle.failures.append((Reason(LimitKind(kind), oracle.line(), failure), ops.invert(holds)))
    elif not known and kind == "range":
        raise Unsupported(f"The graph cannot follow the original here: {failure}.")
    elif not known:
        raise AlwaysFails(failure)


class AlwaysFails(RuntimeError):
    """A check that fails whatever the data."""
