"""How far a quantised file's own result moves when values at the edge of a level are rounded the other way.

One such value changes all that follows it, so no replay gives another implementation's very result.
"""

from __future__ import annotations

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._verification.compare.pairing import Table
from stillgraph._verification.compare.tolerance import distance

_FACTOR = 2
_MOST_NOISE = 0.1  # of an output's root mean square; where the original moves further, a check cannot tell


def _spread(want: Array, other: Array) -> Array:
    """The root mean square of the distances, and the largest."""
    gaps = distance(want, other).astype(np.float64)
    return np.array([np.sqrt(np.mean(gaps**2)), gaps.max()]) if gaps.size else np.zeros(2)


class LevelNoise:
    def __init__(self, want: Table) -> None:
        self._want, self._changes_shapes = want, False
        self._moved = [np.zeros(2) for _ in want]

    def add(self, replayed: Table) -> None:
        for moved, want, other in zip(self._moved, self._want, replayed, strict=True):
            if want.shape != other.shape:
                self._changes_shapes = True
            elif np.isfinite(spread := _spread(want, other)).all():
                np.maximum(moved, spread, out=moved)

    @property
    def has_moved(self) -> bool:
        return any(moved.any() for moved in self._moved)

    def _reaches(self, got: Table) -> bool:
        triples = zip(self._moved, self._want, got, strict=True)
        return all(w.shape == g.shape and (_spread(w, g) <= _FACTOR * moved).all() for moved, w, g in triples)

    def covers(self, got: Table) -> bool:
        pairs = zip(self._moved, self._want, strict=True)
        return self._reaches(got) and all(
            not moved[0] or moved[0] <= _MOST_NOISE * _spread(want, np.zeros_like(want))[0] for moved, want in pairs
        )

    def leaves_open(self, got: Table) -> bool:
        return self._changes_shapes or self._reaches(got)
