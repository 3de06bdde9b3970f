"""What every front end takes and gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from stillgraph.rewrites.ir.evaluator import Evaluator
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.planning.limits import PlannedLimit
from stillgraph.rewrites.planning.ports import Returned, WrittenArgument


@dataclass
class Sample:
    """One input, as a graph sees it."""

    evaluator: Callable[[], Evaluator]
    runs_in_eager: Callable[[], bool]  # always true for the first
    is_real: bool = True


@dataclass
class Captured:
    """A program whose sizes may still depend on the data, with the names of its outputs."""

    program: Program
    names: list[str]
    warnings: list[str]
    loops: list[PlannedLimit]
    returned: list[Returned] = field(default_factory=list)  # of a torch model; their flags follow the results
    written: list[WrittenArgument] = field(default_factory=list)  # their values come next
    may_lose_state: bool = False  # on a path that is not in the graph
    tensors: dict[str, Node] = field(default_factory=dict)  # of an ONNX file, by their names there

    @property
    def output_names(self) -> list[str]:
        flags = {x.flag for x in self.returned} - {None}
        return [*self.names, *["found"] * len(flags), *(f"{x.name}_written" for x in self.written)]
