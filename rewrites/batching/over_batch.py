"""Gives the inputs and results of a static graph a first axis for the batch."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

from stillgraph.rewrites.batching import rules  # noqa: F401  (they register)
from stillgraph.rewrites.batching.mapper import Mapper, has_unit_axis
from stillgraph.rewrites.ir.graph import Node


@dataclass
class Batched:
    inputs: dict[str, Node]
    results: dict[str, Node]
    added: list[str]  # those that have one axis more than before; in the others, the batch replaces an axis of size 1


def over_batch(inputs: Mapping[str, Node], results: Mapping[str, Node], keep_axes: Container[str]) -> Batched:
    """The first axis of the results in `keep_axes` is not one that the batch may replace."""
    m, named = Mapper.of_graph([*inputs.values(), *results.values()]), {**inputs, **results}
    added = [name for name, node in named.items() if name in keep_axes or not has_unit_axis(node)]
    return Batched(
        {name: m.held[node] for name, node in inputs.items()},
        {name: m.stacked(node) if name in added else m.folded(node) for name, node in results.items()},
        added,
    )
