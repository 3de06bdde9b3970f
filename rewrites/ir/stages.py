"""How far the passes have brought a graph."""

from __future__ import annotations

import enum


class Stage(enum.IntEnum):
    TRACING = enum.auto()  # inside a capture, where views are chains of nodes
    CAPTURED = enum.auto()  # sizes may be nodes
    WITHOUT_NMS = enum.auto()
    STATIC = enum.auto()  # every size is a number
    LEGAL = enum.auto()  # within the limits of the target too

    def __str__(self) -> str:
        return "without NMS" if self is Stage.WITHOUT_NMS else self.name.lower()
