"""Suppresses the independent groups of an NMS side by side.

Before: one list of the 4,000 boxes of four pyramid levels, in 16 tiles one after another.
After:  four lanes of 1,000, in 4 tiles. Small groups share a lane.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from stillgraph._base.targets import Target
from stillgraph.rewrites.analysis.groups import group_sizes
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir.bounds import EXACT_IN_FLOAT
from stillgraph.rewrites.ir.graph import SMALL, Node, constant
from stillgraph.rewrites.ir.sort_keys import first_places
from stillgraph.rewrites.nms.suppression import pairs_compared


@dataclass(frozen=True)
class Lanes:
    of_group: tuple[int, ...]
    length: int
    are_shared: bool  # whether any lane holds two groups

    def deal(self, group: Node, is_real: Node, target: Target) -> tuple[Node, Node]:
        """Each lane's places in the ranking, best first, and whether each holds one of its boxes."""
        numbers = torch.arange(max(self.of_group) + 1)[:, None]
        table = constant((torch.tensor(self.of_group) == numbers).float())
        belongs = ops.mul(ops.gather(table, ops.cast(group, torch.int64), 1), ops.cast(is_real, torch.float32))
        belongs = ops.unsqueeze(belongs, 1)
        members = first_places(belongs, self.length, target)
        return members, ops.gather_elements(belongs, members, 2)


def collect(members: Node, survives: Node, slots: int) -> Node:
    """From lanes back to the ranking."""
    spread = ops.scatter(ops.full((*members.shape[:2], slots), 0, survives.dtype), members, survives, 2)
    return ops.reduce(spread, "sum", [0])


def plan_lanes(groups: Node, slots: int, wanted: int | None) -> Lanes | None:
    """None unless each group has a proven size, and lanes compare fewer pairs than one list does."""
    found = group_sizes(groups)
    if not found or min(found) < 0 or max(found) >= SMALL or slots >= EXACT_IN_FLOAT:
        return None
    length = min(max(found.values()), slots)
    of_group = [0] * (max(found) + 1)
    room: list[int] = []
    for group, size in found.most_common():
        lane = next((lane for lane, free in enumerate(room) if size <= free), len(room))
        if lane == len(room):
            room.append(length)
        of_group[group], room[lane] = lane, room[lane] - size
    if not length or len(room) * pairs_compared(length, wanted) >= pairs_compared(slots, wanted):
        return None
    return Lanes(tuple(of_group), length, len(room) < len(found))
