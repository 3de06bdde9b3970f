"""A graph with its inputs and results: what a pass takes and gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Reason
from stillgraph.rewrites.ir.graph import Node, transform


@dataclass(frozen=True)
class Status:
    """What a static program tells besides its outputs."""

    axes: list[list[int | None]]  # for each axis of each output, its place in `counts`
    counts: list[Node]
    exact: Node
    needed: Node
    branches: list[SourceLine]
    sides_taken: Node | None  # [branches, 2]; only verification asks for it
    narrowed: tuple[int, ...] = ()  # the places of the outputs that the model gives as int64, and the graph as int32

    def mapped(self, new: Mapping[Node, Node]) -> Status:
        return dataclasses.replace(
            self,
            counts=[new[x] for x in self.counts],
            exact=new[self.exact],
            needed=new[self.needed],
            sides_taken=self.sides_taken and new[self.sides_taken],
        )


@dataclass(frozen=True)
class Program:
    """Padding turns `failures` and `demands` into a `status`, and zeroes the outputs past their counts."""

    inputs: list[Node]
    outputs: list[Node]
    failures: dict[Reason, Node] = field(default_factory=dict)  # scalars, true when the outputs are not eager's
    demands: list[tuple[str, Node]] = field(default_factory=list)  # what an input asks of a site
    status: Status | None = None
    holders: Mapping[Node, Node] | None = None  # after a pass: for a captured node, the one that holds it now

    @property
    def results(self) -> list[Node]:
        """All that a caller gets."""
        if self.status:
            return [*self.outputs, *self.status.counts, self.status.exact, self.status.needed]
        return [*self.outputs, *self.failures.values(), *(needed for _, needed in self.demands)]

    @property
    def roots(self) -> list[Node]:
        sides = self.status and self.status.sides_taken
        return [*self.results, sides] if sides else self.results

    def holders_after(self, new: Mapping[Node, Node]) -> Mapping[Node, Node]:
        if self.holders is None:
            return new
        return {captured: new[holder] for captured, holder in self.holders.items() if holder in new}

    def mapped(self, new: Mapping[Node, Node]) -> Program:
        """`new` has what takes the place of each root, and of each other node that lives on."""
        return Program(
            self.inputs,
            [new[output] for output in self.outputs],
            {reason: new[failed] for reason, failed in self.failures.items()},
            [(site, new[needed]) for site, needed in self.demands],
            self.status and self.status.mapped(new),
            self.holders_after(new),
        )

    def transformed(self, replace: Callable[[Node], Node]) -> Program:
        """`replace` gets each node, rebuilt on what it gave for the node's inputs."""
        return self.mapped(transform(self.roots, replace))
