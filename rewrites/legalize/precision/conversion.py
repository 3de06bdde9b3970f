"""What the two precisions have in common."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.legalize.precision.border import Layer
from stillgraph.rewrites.legalize.precision.measuring import Samples
from stillgraph.rewrites.planning.limits import Planner


class Keep(enum.IntEnum):
    """How much of a layer stays in float32."""

    NOTHING = 0
    ARITHMETIC = 1  # its weights are still stored as int8
    ALL = 2


@dataclass
class Converted:
    program: Program
    network_values: dict[Node, Node] = field(default_factory=dict)  # for each of the float32 program, ours in float32


class Conversion(Protocol):
    out_of_range: Mapping[Layer, Keep]  # what must be kept, whatever the agreement
    converted_macs: int  # of the layers that compute in this precision, if none is kept

    def convert(self, kept: Mapping[Layer, Keep], planner: Planner) -> Converted: ...

    def gains(self, samples: Samples) -> dict[tuple[Layer, Keep], float]:
        """How much noise it saves a layer to keep that much of it."""
