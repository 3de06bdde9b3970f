"""Pairs the rows of two tables one to one. A table is several outputs of the same length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillgraph._manifest import Array
from stillgraph._verification.tolerance import distance, magnitude, row_errors

Table = Sequence[Array]

_MOST_PAIRS = 1 << 25
_SIEVE = 8  # entries of a row that all pairs are compared on, before the rest


def pair_rows(want: Table, got: Table, tolerance: float) -> Array:
    """For each row of `want` its partner in `got`, or -1."""
    partner = np.full(len(want[0]), -1)
    if any(w.shape[1:] != g.shape[1:] for w, g in zip(want, got, strict=True)):
        return partner
    columns = [(w, g, magnitude(w)) for w, g in zip(want, got, strict=True)]
    shared = min(len(want[0]), len(got[0]))
    in_place = np.all([row_errors(w[:shared], g[:shared], scale)[1] <= tolerance for w, g, scale in columns], axis=0)
    partner[:shared][in_place] = np.flatnonzero(in_place)
    left, right = np.flatnonzero(partner < 0), np.setdiff1d(np.arange(len(got[0])), partner)
    if not 0 < len(left) * len(right) <= _MOST_PAIRS:
        return partner

    close = np.ones((len(left), len(right)), bool)
    for w, g, scale in columns:
        width = int(np.prod(w.shape[1:]))
        for place in range(min(width, _SIEVE)):
            a, b = w.reshape(len(w), width)[left, place], g.reshape(len(g), width)[right, place]
            close &= distance(a[:, None], b[None]) <= tolerance * scale.flat[place % scale.size]
    for w, g, scale in columns:
        for i, j in np.argwhere(close) if w[:1].size > _SIEVE else ():
            close[i, j] = row_errors(w[left[i]][None], g[right[j]][None], scale)[1][0] <= tolerance

    from scipy.optimize import linear_sum_assignment

    moved = (left[:, None] - right[None]).astype(float) ** 2  # equal rows keep their order
    rows, others = linear_sum_assignment(np.where(close, moved, moved.max() * len(left) + 1))
    paired = close[rows, others]
    partner[left[rows[paired]]] = right[others[paired]]
    return partner


def _is_sorted(values: Array, slack: float = 0.0) -> bool:
    with np.errstate(invalid="ignore"):
        steps = np.diff(values.astype(float))
    return not (steps > slack).any() or not (steps < -slack).any()


class Scores:
    """The columns by which eager's table is sorted, if there are any."""

    def __init__(self, want: Table, tolerance: float) -> None:
        floats = [(place, w) for place, w in enumerate(want) if w.dtype.kind == "f" and len(w)]
        vectors = [(place, 0) for place, w in floats if w.size == len(w)]
        columns = [
            (place, c) for place, w in floats if w.ndim == 2 and magnitude(w).size > 1 for c in range(w.shape[1])
        ]

        def rising_or_falling(candidates: list[tuple[int, int]]) -> list[tuple[int, int]]:
            values = {key: self._column(want, key) for key in candidates}
            return [key for key, v in values.items() if _is_sorted(v) and v[0] != v[-1]]

        all_tied = [key for key in vectors if (self._column(want, key) == self._column(want, key)[0]).all()]
        self._want = want
        self._keys = rising_or_falling(vectors) or rising_or_falling(columns) or all_tied
        self._slack = {key: tolerance * float(magnitude(want[key[0]]).flat[key[1]]) for key in self._keys}

    @staticmethod
    def _column(table: Table, key: tuple[int, int]) -> Array:
        return table[key[0]].reshape(len(table[key[0]]), -1)[:, key[1]]

    def tie(self, rows: Array, others: Array) -> Array:
        tied = np.full(len(rows), bool(self._keys))
        for key, slack in self._slack.items():
            values = self._column(self._want, key)
            tied &= distance(values[rows], values[others]) <= slack
        return tied

    def sorted_alike(self, got: Table) -> bool:
        """A short table may be sorted by chance, which says nothing about the other."""
        if len(self._want[0]) < 8 or not len(got[0]):
            return True
        return all(_is_sorted(self._column(got, key), 2 * slack) for key, slack in self._slack.items())
