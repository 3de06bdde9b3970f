"""How far a value may be from eager's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stillgraph._manifest import Array

FULL, HALF = 1e-4, 1e-2  # shares of an output's magnitude, by precision
_LEAST_MAGNITUDE = 2.5e-3  # runtimes approximate sigmoid and tanh to about 2e-7, however small the result
_FEW_COLUMNS = 16
_COLUMN_FLOOR = 0.01  # of the whole output's magnitude
_CHUNK = 1 << 22


def default_for(arrays: Sequence[Array]) -> float:
    return HALF if any(array.dtype == np.float16 for array in arrays) else FULL


def _chunks(rows: int, array: Array) -> Iterator[slice]:
    step = max(_CHUNK * rows // max(array.size, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def magnitude(want: Array) -> Array:
    """The largest finite value. Each column of a narrow table has its own, so that scores beside boxes count."""
    by_column = want.ndim >= 2 and 0 < want.shape[-1] <= _FEW_COLUMNS
    table = want.reshape(-1, want.shape[-1] if by_column else 1)
    largest = np.zeros(table.shape[1])
    for part in _chunks(len(table), table) if want.dtype.kind == "f" else ():
        largest = np.maximum(largest, np.abs(table[part]).max(0, initial=0, where=np.isfinite(table[part])))
    found: Array = np.maximum(largest, max(_COLUMN_FLOOR * largest.max(), _LEAST_MAGNITUDE))
    return found if by_column else found.reshape(())


def distance(want: Array, got: Array) -> Array:
    """0 between equal values, NaN and infinities included. Infinite where only one is finite, or integers differ."""
    if want.dtype.kind != "f":
        return np.where(want == got, 0.0, np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(np.subtract(want, got, dtype=np.promote_types(want.dtype, np.float32))))
    if np.isfinite(gap).all():
        return gap
    return np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0.0, np.where(np.isnan(gap), np.inf, gap))


def row_errors(want: Array, got: Array, scale: Array) -> tuple[Array, Array]:
    """For each row, the largest distance, and the largest distance as a share of `scale`."""
    want, got = np.atleast_1d(want, got)
    absolute, relative = np.zeros(len(want)), np.zeros(len(want))
    for part in _chunks(len(want), want):
        gap, axes = distance(want[part], got[part]), tuple(range(1, want.ndim))
        absolute[part] = gap.max(axes, initial=0)
        relative[part] = (gap / scale).max(axes, initial=0) if scale.ndim else absolute[part] / scale
    return absolute, relative


def agree(want: Array, got: Array, tolerance: float) -> bool:
    return want.shape == got.shape and bool((row_errors(want, got, magnitude(want))[1] <= tolerance).all())
