"""How many turns a loop on data gets, in any front end."""

from __future__ import annotations

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import LimitKind
from stillgraph.rewrites.planning.limits import PlannedLimit

MAX_TURNS = 1024  # of one loop, on one path
PROVEN_TURNS = 512  # a loop that is proven to end within these needs no capacity
FEWEST_TURNS, AMPLE_TURNS, _HEADROOM = 32, 128, 4


def turns_for(needed: int) -> int:
    """The capacity of a loop in which the samples take that many turns."""
    return min(max(FEWEST_TURNS, min(_HEADROOM * needed, max(2 * needed, AMPLE_TURNS))), MAX_TURNS)


def new_limit(line: SourceLine, earlier_loops: int) -> PlannedLimit:
    return PlannedLimit(f"turns{earlier_loops + 1 if earlier_loops else ''}", LimitKind.TURNS, line)
