"""Differences between a file and eager, each open until a replay of eager shows the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from stillgraph._manifest import Array
from stillgraph._verification.pairing import Scores, Table, pair_rows
from stillgraph._verification.tolerance import distance, magnitude


class Dispute(Protocol):
    excused: list[str]
    churn: float  # the largest share of eager's own result that one replay changed

    @property
    def is_open(self) -> bool: ...

    def consider(self, replayed: Table, why: str) -> None: ...

    def describe(self) -> str: ...


def _rows(numbers: set[int] | Array) -> str:
    listed = sorted(map(int, numbers))
    shown = ", ".join(map(str, listed[:5])) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
    return f"{'row' if len(listed) == 1 else 'rows'} {shown}"


class RowDispute:
    def __init__(self, want: Table, got: Table, tolerance: float, part: Callable[[Table], Table] = lambda t: t) -> None:
        self._want, self._got, self._tolerance, self._part = part(want), part(got), tolerance, part
        self.partner = pair_rows(self._want, self._got, tolerance)
        self.excused: list[str] = []
        self.churn = 0.0
        paired = np.flatnonzero(self.partner >= 0)
        self._missing = set(np.flatnonzero(self.partner < 0).tolist())
        self._extra = set(range(len(self._got[0]))) - set(self.partner.tolist())
        self._needs_other_length = len(self._want[0]) != len(self._got[0])

        scores, as_ordered = Scores(self._want, tolerance), paired[np.argsort(self.partner[paired])]
        moved = as_ordered != paired
        tied = scores.tie(as_ordered, paired)
        if (moved & tied).any():
            self.excused.append(f"{_rows(as_ordered[moved & tied])} changed places between tied scores")
        self._misplaced = set(self.partner[as_ordered[moved & ~tied]].tolist())
        if self._extra and not scores.sorted_alike(self._got):
            self._misplaced |= self._extra

    @property
    def is_open(self) -> bool:
        return bool(self._missing or self._extra or self._misplaced or self._needs_other_length)

    def consider(self, replayed: Table, why: str) -> None:
        try:
            replayed = self._part(replayed)
            if len({len(column) for column in replayed}) > 1:
                return
        except (IndexError, TypeError):  # the replay has another rank
            return
        in_replay = pair_rows(self._want, replayed, self._tolerance)
        gone = set(np.flatnonzero(in_replay < 0).tolist())
        self.churn = max(self.churn, len(gone) / len(in_replay) if len(gone) >= 3 else 0.0)
        in_file = pair_rows(replayed, self._got, self._tolerance)
        is_new = ~np.isin(np.arange(len(in_file)), in_replay)
        missing, extra = self._missing & gone, self._extra & set(in_file[is_new].tolist())
        placed = self._misplaced & set(np.flatnonzero(in_file == np.arange(len(in_file))).tolist())
        for rows, what in (
            (missing, "of eager"),
            (extra, "of the file"),
            (placed, "of the file, in that place,"),
        ):
            if rows:
                self.excused.append(f"{_rows(rows)} {what} can come or go with {why}")
        self._missing -= missing
        self._extra -= extra
        self._misplaced -= placed
        self._needs_other_length &= len(replayed[0]) == len(self._want[0])

    def describe(self) -> str:
        problems = [f"the file has {len(self._got[0])} rows and eager {len(self._want[0])}"] * self._needs_other_length
        problems += [f"no partner for {_rows(self._missing)} of eager"] if self._missing else []
        problems += [f"no partner for {_rows(self._extra)} of the file"] if self._extra else []
        problems += [f"the file has {_rows(self._misplaced)} out of order"] if self._misplaced else []
        return "; ".join(problems)


class EntryDispute:
    """For a dense output, such as a map of labels, where each entry has a decision of its own."""

    def __init__(self, want: Array, got: Array, tolerance: float) -> None:
        self._want, self._got, self._slack = want, got, tolerance * magnitude(want)
        self._open = distance(want, got) > self._slack
        self.excused: list[str] = []
        self.churn = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self._open.any())

    def consider(self, replayed: Table, why: str) -> None:
        if replayed[0].shape == self._got.shape:
            changed = distance(self._want, replayed[0]) > self._slack
            self.churn = max(self.churn, float(changed.mean()) if changed.sum() >= 3 else 0.0)
            settled = self._open & (distance(replayed[0], self._got) <= self._slack)
            if settled.any():
                self.excused.append(f"{settled.sum()} entries change with {why}")
                self._open = self._open & ~settled

    def describe(self) -> str:
        first = tuple(map(int, np.argwhere(self._open)[0]))
        return (
            f"{self._open.sum()} of {self._open.size} entries differ; at {list(first)} "
            f"the file has {self._got[first]} and eager {self._want[first]}"
        )
