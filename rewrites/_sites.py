"""Places in the user's code, and the reasons for which a graph can be inexact there."""

from __future__ import annotations

import linecache
from typing import Literal, NamedTuple


class Site(NamedTuple):
    file: str
    line: int
    function: str
    caller: Site | None = None  # the user's own line, when `file` belongs to an installed package

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def show(self) -> str:
        shown = f"  {self}, in {self.function}\n    {self.code}".rstrip()
        return f"{self.caller.show()}\n{shown}" if self.caller else shown


NOWHERE = Site("<unknown>", 0, "<model>")


class Reason(NamedTuple):
    """Eager would raise at `site` ("check"), compute what the graph cannot ("range"), or take a side it lacks."""

    kind: Literal["check", "range", "branch"]
    site: Site
    message: str


class Unsupported(BaseException):
    """Code with no exact static form. No `Exception`, so that a model's own `except` lets it pass."""

    def __init__(self, problem: str, way_out: str = "", site: Site | None = None) -> None:
        super().__init__(problem)
        self.problem, self.site = problem, site
        self.way_out = way_out or "Replace the function with a hook: @stillgraph.hook('module.function')."


class Refused(Unsupported):
    """Ends the export on whichever path it is found, where other `Unsupported` code only leaves its path out."""
