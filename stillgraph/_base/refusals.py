"""Why a graph can be inexact, and why code can have no static form."""

from __future__ import annotations

from typing import Literal, NamedTuple

from stillgraph._base.lines import SourceLine


class Reason(NamedTuple):
    """Eager would raise at `line` ("check"), compute what the graph cannot ("range"), or take a side it lacks."""

    kind: Literal["check", "range", "branch"]
    line: SourceLine
    message: str


class Unsupported(BaseException):
    """Code with no exact static form. No `Exception`, so that a model's own `except` lets it pass."""

    def __init__(self, problem: str, way_out: str = "", line: SourceLine | None = None) -> None:
        super().__init__(problem)
        self.problem, self.way_out, self.line = problem, way_out, line
        self.called: object = None  # the function of torch's that the model was calling


class Refused(Unsupported):
    """Ends the export on whichever path it is found, where other `Unsupported` code only leaves its path out."""
