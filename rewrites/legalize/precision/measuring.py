"""What the samples tell of a network: the range of each tensor, and how much each layer loses by rounding."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node

Samples = Sequence[Callable[[], Evaluator]]
K = TypeVar("K")


@dataclass(frozen=True)
class Span:
    """Of a tensor's finite entries, and of 0."""

    low: float = 0.0
    high: float = 0.0
    is_finite: bool = True

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def covering(self, value: torch.Tensor) -> Span:
        if not value.numel():
            return self
        low, high = value.aminmax()
        if not (is_finite := bool(low.isfinite() and high.isfinite())):
            low, high = value.nan_to_num(0, 0, 0).aminmax()
        return Span(min(self.low, float(low)), max(self.high, float(high)), self.is_finite and is_finite)


@dataclass(frozen=True)
class Channels:
    """Of each place on a tensor's last axis, over all of its rows."""

    low: torch.Tensor
    high: torch.Tensor
    total: torch.Tensor
    rows: int

    @property
    def mean(self) -> torch.Tensor:
        return self.total / self.rows

    @classmethod
    def of(cls, value: torch.Tensor) -> Channels:
        rows = value.nan_to_num(0, 0, 0).flatten(0, -2)
        return cls(rows.amin(0), rows.amax(0), rows.sum(0), len(rows))

    def covering(self, other: Channels) -> Channels:
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return Channels(low, high, self.total + other.total, self.rows + other.rows)


def measured(
    nodes: Iterable[Node], by_channel: Container[Node], samples: Samples
) -> tuple[dict[Node, Span], dict[Node, Channels]]:
    spans, channels = dict.fromkeys(nodes, Span()), dict[Node, Channels]()
    for sample in samples:
        for node, value in sample().each(list(spans)):
            spans[node] = spans[node] if value is None else spans[node].covering(value)
            if node in by_channel and value is not None and value.numel():
                channels[node] = channels[node].covering(Channels.of(value)) if node in channels else Channels.of(value)
    return spans, channels


def noise_shares(pairs: Mapping[K, Sequence[tuple[Node, Node]]], samples: Samples) -> dict[K, float]:
    """For pairs of a tensor and its approximation: the power of the error, as a share of the tensor's."""

    def power(x: Node) -> Node:
        return ops.reduce(ops.mul(x, x), "sum", range(x.rank))

    powers = {key: [(power(ops.sub(near, x)), power(x)) for x, near in each] for key, each in pairs.items()}
    totals = dict.fromkeys((node for each in powers.values() for pair in each for node in pair), 0.0)
    for sample in samples:
        for node, value in sample().each(sorted(totals, key=lambda node: node.serial)):
            totals[node] += 0.0 if value is None else float(value.nan_to_num(0, 0))
    return {
        key: sum(totals[noise] for noise, _ in each) / (sum(totals[signal] for _, signal in each) or 1.0)
        for key, each in powers.items()
    }
