"""Tells where eager's own result is decided by rounding, so that no file can be checked there.

A flat image that is scaled to its own range is the usual case: all that is left of it is its rounding errors.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._verification.compare.pairing import Table, pair_rows
from stillgraph._verification.compare.tolerance import Wanted, distance

OTHER_ROUNDING = "all values rounded otherwise"  # marks a replay, which can leave a check open but never pass it
NOISE_FACTOR = 8  # two implementations may differ this many times as much as eager does from itself
_FLAT = 0.5  # of the entries or rows


class Instability:
    """How far replays that differ from eager by rounding alone have moved the entries and the rows of one table."""

    def __init__(self, wanted: Sequence[Wanted], tolerance: float) -> None:
        self._wanted, self._tolerance = wanted, tolerance
        self._moved: list[Array] = [np.zeros((), np.float32) for _ in wanted]
        self._rows = 0

    def add(self, replayed: Table) -> None:
        for place, (wanted, array) in enumerate(zip(self._wanted, replayed, strict=True)):
            if wanted.array.shape == array.shape:
                self._moved[place] = np.maximum(self._moved[place], distance(wanted.array, array))
        if self._has_other_rows(replayed):
            self._rows = max(self._rows, self._unpaired(replayed))

    def _has_other_rows(self, table: Table) -> bool:
        pairs = zip(self._wanted, table, strict=True)
        is_table = all(w.array.ndim == x.ndim > 0 for w, x in pairs) and len({len(x) for x in table}) == 1
        return is_table and len(table[0]) != len(self._wanted[0].array)

    def _unpaired(self, table: Table) -> int:
        paired = int((pair_rows(self._wanted, table, self._tolerance) >= 0).sum())
        return len(table[0]) + len(self._wanted[0].array) - 2 * paired

    def explains(self, got: Table, is_derived: bool) -> bool:
        """Each entry that differs must itself have moved, unless the input is flat.

        There one entry is like the next, and which of them move is chance. An input counts as flat if it is derived, or
        if much of the result moves.
        """
        if self._has_other_rows(got):
            is_flat = is_derived or self._rows >= _FLAT * len(self._wanted[0].array)
            return is_flat and self._unpaired(got) <= NOISE_FACTOR * self._rows
        return all(self._explains(*each, is_derived) for each in zip(self._wanted, self._moved, got, strict=True))

    def _explains(self, wanted: Wanted, moved: Array, got: Array, is_derived: bool) -> bool:
        if wanted.array.shape != got.shape:
            return False
        errors, slack = distance(wanted.array, got), wanted.slack(self._tolerance)
        reach = NOISE_FACTOR * np.broadcast_to(moved, got.shape)
        is_left = errors > np.maximum(slack, reach)
        if not is_left.any():
            return True
        unstable = (reach > slack).sum()
        is_flat = is_derived or unstable >= _FLAT * got.size
        return bool(is_flat and is_left.sum() <= unstable and errors[is_left].max() <= reach.max())
