"""Stops a capture whose branches and turns would use up the machine's memory."""

from __future__ import annotations

from collections.abc import Callable

from stillgraph._base.lines import SourceLine
from stillgraph._base.refusals import Refused
from stillgraph.rewrites.ir.graph import current

MAX_NODES = 1_000_000  # in all runs
MAX_CONSTANT_BYTES = 8 << 30  # beyond twice the model's own tensors
_WAY_OUT = "Give its loop a lower capacity, lower max_paths (--max-paths), or replace the function with a hook."


def require_room_for_nodes(line: SourceLine) -> None:
    if len(current().nodes) > MAX_NODES:
        raise Refused(f"The turns and branches up to this one build more than {MAX_NODES:,} nodes.", _WAY_OUT, line)


def require_room_for_constants(line: SourceLine, own_bytes: Callable[[], int]) -> None:
    """Work on weights alone is stored, once for each turn and path on which it differs."""
    stored = current().constant_bytes
    if stored > MAX_CONSTANT_BYTES and stored > MAX_CONSTANT_BYTES + 2 * own_bytes():
        problem = f"The turns and branches up to this one compute {stored / 2**30:.1f} GiB of constants."
        raise Refused(problem, _WAY_OUT, line)
