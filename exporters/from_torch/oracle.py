"""Answers a model's questions about its data, during one run along one path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from stillgraph._base import scoped
from stillgraph._base.refusals import Reason, Unsupported
from stillgraph._torch.frames import current_line
from stillgraph._torch.private import traced_again, untraced
from stillgraph._torch.state.watch import unwatched
from stillgraph.exporters.from_torch import tracing
from stillgraph.exporters.from_torch.tracing import Tracing
from stillgraph.rewrites.ir import ops, sizes
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, Size, as_size, at, current

MAX_VALUES = 256  # of a number that Python needs as a plain int: each value is a path


@dataclass
class Oracle:
    choose: Callable[[Node], bool]  # picks a side of a condition that is still open
    on_repeat: Callable[[], object]  # a question about the data whose answer this path knows
    assumed: Callable[[Node], int | None] = lambda node: None  # the value of a number that is outside the data
    on_fact: Callable[[Mapping[Node, bool]], None] = lambda facts: None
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
        subject, least, most = _as_range(condition)
        if subject in self._ranges:
            low, high = self._ranges[subject]
            if least <= low <= high <= most or high < least or most < low:
                return least <= low <= most
        return None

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
    if condition.op in (prims.EQ, prims.LE, prims.LT) and not condition.inputs[0].is_float:
        (a, b), gap = condition.inputs, int(condition.op is prims.LT)
        if b.is_constant:
            return a, b.bounds[0] if condition.op is prims.EQ else a.bounds[0], b.bounds[0] - gap
        if a.is_constant:
            return b, a.bounds[0] + gap, a.bounds[0] if condition.op is prims.EQ else b.bounds[1]
    return condition, 1, 1


_ALREADY = contextlib.nullcontext()
_WITHOUT_A_RUN: ContextVar[Oracle | None] = ContextVar("stillgraph oracle", default=None)


def answering(oracle: Oracle) -> contextlib.AbstractContextManager[Oracle | None]:
    """For lowerings that are called with no model running, as they are for an ONNX file."""
    return scoped.value(_WITHOUT_A_RUN, oracle)


def _oracle() -> Oracle:
    return _WITHOUT_A_RUN.get() or tracing.required().oracle


def is_capturing() -> bool:
    """Whether this thread runs a model's own code for a capture."""
    run = tracing.active()
    return run is not None and not run.is_building


def building() -> contextlib.AbstractContextManager[None]:
    """For adding nodes from Python code that the model called."""
    run = tracing.required()
    return _ALREADY if run.is_building else _building(run)


@contextlib.contextmanager
def _building(run: Tracing) -> Iterator[None]:
    run.is_building = True
    try:
        with untraced(), unwatched(), at(current_line()):
            yield
    finally:
        run.is_building = False


@contextlib.contextmanager
def tracing_again() -> Iterator[None]:
    """Lifts `building`."""
    run = tracing.required()
    was_building, run.is_building = run.is_building, False
    try:
        with traced_again():
            yield
    finally:
        run.is_building = was_building


def decide(condition: Node) -> bool:
    """The side that this run takes. Another run takes the other."""
    return _oracle().decide(condition)


def assumed(number: Node) -> int | None:
    return _oracle().assumed(number)


def concrete(size: Size) -> int:
    """A plain int for `size`, at the price of one path for each of its values."""
    size = as_size(size)
    if isinstance(size, int):
        return size
    if (value := assumed(size)) is not None:
        return value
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
    oracle = _oracle()
    known = oracle.known(holds)
    if known is None:
        line = current().line if _WITHOUT_A_RUN.get() else current_line()
        oracle.failures.append((Reason(kind, line, failure), ops.invert(holds)))
    elif not known and kind == "range":
        raise Unsupported(f"The graph cannot follow eager here: {failure}.")
    elif not known:
        raise AlwaysFails(failure)


class AlwaysFails(RuntimeError):
    """A check that fails whatever the data."""
