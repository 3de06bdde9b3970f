"""Pairs the rows of two tables one to one. A table is several outputs of the same length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._verification.compare.tolerance import Wanted, distance

Table = Sequence[Array]

_MOST_PAIRS = 1 << 25
_FEW_COLUMNS = 16
_SIEVE = 8  # entries of a row that all pairs are compared on, before the rest


def pair_rows(wanted: Sequence[Wanted], got: Table, tolerance: float) -> Array:
    """For each row of `wanted` its partner in `got`, or -1."""
    columns = list(zip(wanted, got, strict=True))
    partner = np.full(len(wanted[0].array), -1)
    if any(w.array.shape[1:] != g.shape[1:] for w, g in columns):
        return partner
    shared = min(len(partner), len(got[0]))
    in_place = np.all(
        [w.row_errors(g, np.arange(shared), np.arange(shared))[1] <= tolerance for w, g in columns], axis=0
    )
    partner[:shared][in_place] = np.flatnonzero(in_place)
    left, right = np.flatnonzero(partner < 0), np.setdiff1d(np.arange(len(got[0])), partner)
    if not 0 < len(left) * len(right) <= _MOST_PAIRS:
        return partner

    close = np.ones((len(left), len(right)), bool)
    for w, g in columns:
        width = int(np.prod(g.shape[1:]))
        slack = np.array([tolerance * w.scale.at(slice(row, row + 1)).ravel()[:_SIEVE] for row in left])
        for place in range(min(width, _SIEVE)):
            a, b = w.array.reshape(len(w.array), width)[left, place], g.reshape(len(g), width)[right, place]
            close &= distance(a[:, None], b[None]) <= slack[:, place, None]
    for w, g in columns:
        if g[:1].size > _SIEVE:
            rows, others = np.nonzero(close)
            close[rows, others] = w.row_errors(g, left[rows], right[others])[1] <= tolerance

    from scipy.optimize import linear_sum_assignment

    moved = (left[:, None] - right[None]).astype(float) ** 2  # equal rows keep their order
    rows, others = linear_sum_assignment(np.where(close, moved, moved.max() * len(left) + 1))
    paired = close[rows, others]
    partner[left[rows[paired]]] = right[others[paired]]
    return partner


def _is_sorted(values: Array, slack: float | Array = 0.0) -> bool:
    with np.errstate(invalid="ignore"):
        steps = np.diff(values.astype(float))
    return not (steps > slack).any() or not (steps < -slack).any()


class Scores:
    """The columns by which eager's table seems to be sorted, if there are any."""

    def __init__(self, wanted: Sequence[Wanted], tolerance: float) -> None:
        want = self._want = [w.array for w in wanted]
        floats = [(place, w) for place, w in enumerate(want) if w.dtype.kind == "f" and len(w)]
        vectors = [(place, 0) for place, w in floats if w.size == len(w)]
        tables = [(place, w) for place, w in floats if w.ndim == 2 and w.shape[1] <= _FEW_COLUMNS]
        columns = [(place, column) for place, w in tables for column in range(w.shape[1])]

        def rising_or_falling(candidates: list[tuple[int, int]]) -> list[tuple[int, int]]:
            values = {key: self._column(want, key) for key in candidates}
            return [key for key, v in values.items() if _is_sorted(v) and v[0] != v[-1]]

        all_tied = [key for key in vectors if (self._column(want, key) == self._column(want, key)[0]).all()]
        self._keys = rising_or_falling(vectors) or rising_or_falling(columns) or all_tied
        slacks = {place: wanted[place].slack(tolerance) for place, _ in self._keys}
        self._slack = {key: slacks[key[0]].reshape(len(want[0]), -1)[:, key[1]] for key in self._keys}

    @staticmethod
    def _column(table: Table, key: tuple[int, int]) -> Array:
        return table[key[0]].reshape(len(table[key[0]]), -1)[:, key[1]]

    def tie(self, rows: Array, others: Array) -> Array:
        tied = np.full(len(rows), bool(self._keys))
        for key, slack in self._slack.items():
            values = self._column(self._want, key)
            tied &= distance(values[rows], values[others]) <= slack[rows]
        return tied

    def sorted_alike(self, got: Table) -> bool:
        """A short table may be sorted by chance, which says nothing about the other."""
        if len(self._want[0]) < 8 or not len(got[0]):
            return True
        return all(_is_sorted(self._column(got, key), 2 * float(slack.max())) for key, slack in self._slack.items())
