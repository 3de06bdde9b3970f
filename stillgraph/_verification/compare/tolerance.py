"""How far a value may be from eager's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._verification.compare.magnitudes import Scale, chunks

FULL, HALF = 1e-4, 1e-2  # shares of an entry's magnitude, by precision
FLOAT16_RUNTIME = 3e-2  # it also adds up in float16, where torch does so in float32


def default_for(arrays: Sequence[Array]) -> float:
    return HALF if any(array.dtype == np.float16 for array in arrays) else FULL


def distance(want: Array, got: Array) -> Array:
    """0 between equal values, NaN and infinities included. Infinite where only one is finite, or integers differ."""
    if want.dtype.kind != "f":
        return np.where(want == got, 0.0, np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(np.subtract(want, got, dtype=np.promote_types(want.dtype, np.float32))))
    if np.isfinite(gap).all():
        return gap
    return np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0.0, np.where(np.isnan(gap), np.inf, gap))


class Wanted:
    """One of eager's outputs, to measure others against."""

    def __init__(self, array: Array) -> None:
        self.array, self.scale = array, Scale(array)

    def row_errors(self, got: Array, rows: Array | None = None, others: Array | None = None) -> tuple[Array, Array]:
        """For each row the largest distance, and the largest as a share of its scale. `rows` face `others` of `got`."""
        want, got = np.atleast_1d(self.array, got)
        count, axes = len(want) if rows is None else len(rows), tuple(range(1, want.ndim))
        absolute, relative = np.zeros(count), np.zeros(count)
        for part in chunks(want, count):
            own, other = (part if chosen is None else chosen[part] for chosen in (rows, others))
            gap = distance(want[own], got[other])
            absolute[part] = gap.max(axes, initial=0)
            if absolute[part].any():
                relative[part] = (gap / self.scale.at(own)).max(axes, initial=0)
        return absolute, relative

    def agrees(self, got: Array, tolerance: float) -> bool:
        return self.array.shape == got.shape and bool((self.row_errors(got)[1] <= tolerance).all())

    def slack(self, tolerance: float) -> Array:
        return tolerance * self.scale.at().reshape(self.array.shape)


def agree(want: Array, got: Array, tolerance: float) -> bool:
    return want.shape == got.shape and Wanted(want).agrees(got, tolerance)
