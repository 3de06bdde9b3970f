"""Finds the sides that a frame's jumps do not reach, since they part inside a call that it makes.

The frame then goes back to its last stop, its *base*, and makes that call again on the way to such a side.
"""

from __future__ import annotations

from collections.abc import Collection
from types import FrameType

from stillgraph._torch.frames import outward
from stillgraph.exporters.from_torch.capture.exits import side_of_test
from stillgraph.exporters.from_torch.capture.flow import flow_of
from stillgraph.exporters.from_torch.capture.points import End, Fork, Point, Stretch
from stillgraph.exporters.from_torch.capture.redirect import may_be_edited

Side = tuple[Point, bool]


def way_to_open_side(start: Stretch, taken: Collection[Side]) -> dict[Point, bool] | None:
    """To the earliest side after `start` that is neither known nor `taken`."""
    reached_by, todo, found = {start.target: start}, [start.target], list[Side]()
    while todo:
        point = todo.pop()
        for side in (True, False) if isinstance(point, Fork) else () if isinstance(point, End) else (True,):
            if (stretch := point.sides.get(side)) is None:
                found += [] if (point, side) in taken else [(point, side)]
            elif stretch.target not in reached_by:
                reached_by[stretch.target] = stretch
                todo.append(stretch.target)
    if not found:
        return None
    point, side = min(found, key=lambda open_side: open_side[0].depth)
    way = {point: side}
    while (stretch := reached_by[point]) is not start:
        way[point := stretch.source] = stretch.side
    return way


def repeating_caller(innermost: FrameType) -> FrameType | None:
    """The nearest frame that makes its present call in a loop, and could make it again."""
    for frame in filter(lambda frame: may_be_edited(frame.f_code), outward(innermost)):
        flow = flow_of(frame.f_code)
        place = flow.place_at(frame.f_lasti)
        has_own_jump = frame is innermost and (flow.is_stop(frame.f_lasti) or side_of_test(frame.f_code, place, True))
        if not has_own_jump and flow.steps[place].opname not in ("FOR_ITER", "SEND") and flow.is_in_loop(place):
            return frame
    return None
