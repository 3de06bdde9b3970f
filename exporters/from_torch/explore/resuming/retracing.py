"""Finds the sides that a frame's jumps do not reach, since they part inside a call that it makes.

The frame then goes back to its last stop, its *base*, and makes that call again on the way to such a side.
"""

from __future__ import annotations

from collections.abc import Collection
from types import FrameType

from stillgraph._python.exits import calls_in_a_loop, is_at_branch
from stillgraph._python.origins import outward
from stillgraph.exporters.from_torch.control.redirect import may_be_edited
from stillgraph.exporters.from_torch.explore.points import Edge, End, Fork, Point

Side = tuple[Point, bool]


def way_to_open_side(start: Edge, taken: Collection[Side]) -> dict[Point, bool] | None:
    """To the earliest side after `start` that is neither known nor `taken`."""
    reached_by, todo, found = {start.target: start}, [start.target], list[Side]()
    while todo:
        point = todo.pop()
        for side in (True, False) if isinstance(point, Fork) else () if isinstance(point, End) else (True,):
            if (edge := point.sides.get(side)) is None:
                found += [] if (point, side) in taken else [(point, side)]
            elif edge.target not in reached_by:
                reached_by[edge.target] = edge
                todo.append(edge.target)
    if not found:
        return None
    point, side = min(found, key=lambda open_side: open_side[0].depth)
    way = {point: side}
    while (edge := reached_by[point]) is not start:
        way[point := edge.source] = edge.side
    return way


def repeating_caller(innermost: FrameType) -> FrameType | None:
    """The nearest frame that makes its present call in a loop, and could make it again."""
    for frame in filter(lambda frame: may_be_edited(frame.f_code), outward(innermost)):
        if not (frame is innermost and is_at_branch(frame)) and calls_in_a_loop(frame):
            return frame
    return None
