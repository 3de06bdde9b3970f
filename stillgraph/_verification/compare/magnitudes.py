"""The size against which each entry's error is measured.

Rounding errors are as large as the values that were added up, so an entry is measured against its like, not
against itself. But a mask of -1e9 is not the like of a logit, nor a box that of a score.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from stillgraph._base.manifest import Array

LEAST = 2.5e-3  # runtimes approximate sigmoid and tanh to about 2e-7, however small the result
_GAP, _WIDE_GAP = 6, 12  # powers of two with no entry in them, which part two kinds of values
_STRAY_SHARE = 0.01  # so few entries below a gap are near zero by chance, unless the gap is wide
_ABOVE_MEDIAN = 5  # powers of two; larger entries do not count for the others
_FILL = 2.0**13  # zeros beside nothing smaller than this are measured against 1
_FEW_COLUMNS, _FEWEST_IN_SLICE = 16, 8
_SLICE_FLOOR = 0.01
_CHUNK = 1 << 22
_OCTAVES, _OCTAVE_OF_ONE = 2200, 1100  # room for every double; 0 is for zeros, NaN and infinities


def chunks(array: Array, rows: int | None = None) -> Iterator[slice]:
    step = max(_CHUNK * len(array) // max(array.size, 1), 1)
    return (slice(start, start + step) for start in range(0, len(array) if rows is None else rows, step))


def _sizes(values: Array) -> Array:
    sizes: Array = np.abs(values, dtype=np.promote_types(values.dtype, np.float32))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def _octaves(sizes: Array) -> Array:
    return np.where(sizes > 0, np.frexp(sizes)[1] + _OCTAVE_OF_ONE, 0)


class Kinds:
    """Parts values into kinds at the gaps between their sizes, and gives each kind its magnitude."""

    def __init__(self, values: Array) -> None:
        counts, largest = np.zeros(_OCTAVES, np.int64), 0.0
        for part in chunks(values):
            sizes = _sizes(values[part])
            counts += np.bincount(_octaves(sizes[sizes > 0]), minlength=_OCTAVES)
            largest = max(largest, float(sizes.max(initial=0)))
        used, below = np.flatnonzero(counts), np.cumsum(counts)
        gaps = np.diff(used) - 1
        is_border = (gaps >= _WIDE_GAP) | ((gaps >= _GAP) & (below[used[:-1]] >= _STRAY_SHARE * below[-1]))
        self._table = np.zeros(_OCTAVES)
        for kind in reversed(np.split(used, np.flatnonzero(is_border) + 1)) if len(used) else ():
            median = kind[np.searchsorted(np.cumsum(counts[kind]), counts[kind].sum() / 2)]
            top = min(kind[-1], median + _ABOVE_MEDIAN) - _OCTAVE_OF_ONE
            self._table[: kind[-1] + 1] = min(largest, 2.0 ** min(int(top), 1023))
        self._table[0] = 1.0 if self._table[0] >= _FILL else self._table[0]
        self.largest = largest

    def of(self, values: Array) -> Array:
        sizes = _sizes(values)
        found: Array = np.maximum(self._table[_octaves(sizes)], sizes)
        return found


class Scale:
    """Of one output: for each entry, the magnitude of its kind, or that of a slice that it is in if less."""

    def __init__(self, want: Array) -> None:
        self._want = want = np.atleast_1d(want)
        self._kinds = Kinds(want) if want.dtype.kind == "f" else None
        self._caps: list[Array] = []
        for axis, length in enumerate(want.shape) if self._kinds and want.size and want.ndim > 1 else ():
            is_many = want.size >= _FEWEST_IN_SLICE * length
            if length > 1 and (is_many or (axis == want.ndim - 1 and length <= _FEW_COLUMNS)):
                self._caps.append(self._slice_magnitudes(axis, is_many))

    def _slice_magnitudes(self, axis: int, is_many: bool) -> Array:
        others = tuple(other for other in range(self._want.ndim) if other != axis)
        found = [_sizes(self._want[part]).max(others, keepdims=True) for part in chunks(self._want)]
        largest = np.concatenate(found) if axis == 0 else np.max(found, axis=0)
        whole = Kinds(largest.ravel()).of(largest) if is_many else largest.max()
        magnitudes: Array = np.maximum(largest, _SLICE_FLOOR * whole)
        return magnitudes

    @property
    def largest(self) -> float:
        return max(self._kinds.largest if self._kinds else 0.0, LEAST)

    def at(self, rows: Any = slice(None)) -> Array:
        """For `want[rows]`."""
        values = self._want[rows]
        if self._kinds is None:
            return np.ones(values.shape, np.float32)
        found = self._kinds.of(values)
        for cap in self._caps:
            np.minimum(found, cap[rows] if len(cap) > 1 else cap, out=found)
        return np.maximum(found, LEAST, out=found)
