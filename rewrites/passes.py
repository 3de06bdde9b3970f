"""What a pass is."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from stillgraph._base.targets import ANY_RUNTIME, Target
from stillgraph.rewrites.ir.program import Program
from stillgraph.rewrites.ir.stages import Stage
from stillgraph.rewrites.planning.limits import Planner


@dataclass(frozen=True)
class Context:
    """All that a pass may know besides the program."""

    planner: Planner
    target: Target = ANY_RUNTIME
    is_quantised: bool = False  # the network will be, after the passes


Rewrite = Callable[[Program, Context], Program]


@dataclass(frozen=True)
class Pass:
    rewrite: Rewrite
    requires: Stage
    ensures: Stage

    @property
    def name(self) -> str:
        return self.rewrite.__name__


def graph_pass(requires: Stage, ensures: Stage | None = None) -> Callable[[Rewrite], Pass]:
    """Without `ensures`, the program stays in its stage."""
    return lambda rewrite: Pass(rewrite, requires, ensures or requires)


def find_pass(path: str) -> Pass:
    """The pass `name` of the file `rewrites/folder/name.py`, for "folder.name"."""
    found: Pass = getattr(importlib.import_module(f"{__package__}.{path}"), path.rpartition(".")[2])
    return found
