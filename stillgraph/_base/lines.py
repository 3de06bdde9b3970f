"""Lines of the user's code."""

from __future__ import annotations

import linecache
import os
from typing import NamedTuple


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str
    caller: SourceLine | None = None  # the user's own line, when `file` belongs to an installed package
    module: str = ""
    qualified_name: str = ""  # of `function`, within its module
    node: str = ""  # in an ONNX file, its name stands for the number, and `function` is its operator

    def __str__(self) -> str:
        return f"{self.file}:{self.node or self.number}"

    @property
    def short(self) -> str:
        """Without folders: what is passed on should not tell where it was made."""
        return f"{os.path.basename(self.file)}:{self.node or self.number}"

    @property
    def code(self) -> str:
        return self.function if self.node else linecache.getline(self.file, self.number).strip()

    def show(self) -> str:
        if self.node:
            return f"  {self.file}, in the node {self.node} ({self.function})"
        shown = f"  {self}, in {self.function}\n    {self.code}".rstrip()
        return f"{self.caller.show()}\n{shown}" if self.caller else shown


NOWHERE = SourceLine("<unknown>", 0, "<model>")
