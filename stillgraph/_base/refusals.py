"""Why a graph can be inexact, and why code can have no static form."""

from __future__ import annotations

import enum
from typing import NamedTuple

from stillgraph._base.lines import SourceLine


class LimitKind(enum.StrEnum):
    """What an input may ask too much of. The first three have the capacity 0."""

    CHECK = "check"  # eager would raise
    RANGE = "range"  # it computes what the graph cannot
    BRANCH = "branch"  # it takes a side that the graph lacks
    MASK = "mask"
    SIZE = "size"
    NMS = "nms"
    ROUNDS = "rounds"
    KEPT = "kept"
    TURNS = "turns"
    ASSIGNMENT = "assignment"
    AXIS = "axis"
    STATE = "state"

    @property
    def has_capacity(self) -> bool:
        return self not in (LimitKind.CHECK, LimitKind.RANGE, LimitKind.BRANCH)

    @classmethod
    def _missing_(cls, value: object) -> LimitKind:
        return cls.SIZE  # a later release may have more


class Reason(NamedTuple):
    """Why the outputs are not eager's, at `line`."""

    kind: LimitKind
    line: SourceLine
    message: str


class Unsupported(BaseException):
    """Code with no exact static form. No `Exception`, so that a model's own `except` lets it pass."""

    def __init__(self, problem: str, way_out: str = "", line: SourceLine | None = None) -> None:
        super().__init__(problem)
        self.problem, self.way_out, self.line = problem, way_out, line
        self.called: object = None  # the function of torch's that the model was calling
        self.target = ""  # for a hook, where that is known
        self.further: list[Unsupported] = []  # that the export would meet once this one is mended


class Refused(Unsupported):
    """Ends the export on whichever path it is found, where other `Unsupported` code only leaves its path out."""
