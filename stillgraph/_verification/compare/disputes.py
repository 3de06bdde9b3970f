"""Differences between a file and eager, each open until a replay of eager shows the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._verification.compare.pairing import Scores, Table, pair_rows
from stillgraph._verification.compare.tolerance import Wanted, distance


class Dispute(Protocol):
    excused: list[str]
    churn: float  # the largest share of eager's own result that ties alone changed in one replay

    @property
    def is_open(self) -> bool: ...

    def consider(self, replayed: Table, why: str, is_tie: bool) -> None: ...

    def describe(self) -> str: ...


def _rows(numbers: set[int] | Array) -> str:
    listed = sorted(map(int, numbers))
    shown = ", ".join(map(str, listed[:5])) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
    return f"{'row' if len(listed) == 1 else 'rows'} {shown}"


def _displaced(partner: Array) -> tuple[Array, Array]:
    """The paired rows that stand elsewhere among the others, and for each the row whose place it has."""
    paired = np.flatnonzero(partner >= 0)
    as_ordered = paired[np.argsort(partner[paired])]
    return as_ordered[as_ordered != paired], paired[as_ordered != paired]


class RowDispute:
    def __init__(
        self, want: Sequence[Wanted], got: Table, tolerance: float, part: Callable[[Table], Table] | None = None
    ) -> None:
        self._part = part or (lambda table: table)
        self._want = [Wanted(array) for array in part([w.array for w in want])] if part else want
        self._got, self._tolerance, self._length = self._part(got), tolerance, len(self._want[0].array)
        self.partner = pair_rows(self._want, self._got, tolerance)
        self.excused: list[str] = []
        self.churn, self._contested = 0.0, 0
        self._missing = set(np.flatnonzero(self.partner < 0).tolist())
        self._extra = set(range(len(self._got[0]))) - set(self.partner.tolist())
        self._needs_other_length = self._length != len(self._got[0])

        scores, (moved, replaced) = Scores(self._want, tolerance), _displaced(self.partner)
        self._misplaced = set(self.partner[moved].tolist())
        # A column may tie by chance. That it is the rows' sort key, only a replay that moves them shows.
        self._tied = set(moved[scores.tie(moved, replaced)].tolist())
        if self._extra and not scores.sorted_alike(self._got):
            self._misplaced |= self._extra

    @property
    def is_open(self) -> bool:
        return bool(self._missing or self._extra or self._misplaced or self._needs_other_length)

    @property
    def is_other_choice(self) -> bool:
        """Whether all that is left are rows in the place of those that ties take from eager.

        Several tied rows can be chosen in more ways than there are replays.
        """
        is_few = len(self._extra | self._misplaced) <= self._contested > 1
        return is_few and bool(self.excused) and not self._missing

    def consider(self, replayed: Table, why: str, is_tie: bool) -> None:
        try:
            replayed = self._part(replayed)
            if len({len(column) for column in replayed}) > 1:
                return
        except (IndexError, TypeError):  # the replay has another rank
            return
        in_replay = pair_rows(self._want, replayed, self._tolerance)
        gone = set(np.flatnonzero(in_replay < 0).tolist())
        self._excuse_ties(gone | set(_displaced(in_replay)[0].tolist()))
        in_file = pair_rows([Wanted(column) for column in replayed], self._got, self._tolerance)
        is_new = ~np.isin(np.arange(len(in_file)), in_replay)
        if is_tie:
            self.churn = max(self.churn, len(gone) / len(in_replay) if len(gone) >= 3 else 0.0)
            self._contested = max(self._contested, int(is_new.sum()))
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
        self._needs_other_length &= len(replayed[0]) == self._length

    def consider_rounding(self, replayed: Table) -> None:
        """A replay whose last bits differ excuses only the order of tied rows."""
        if self._tied and [x.shape for x in replayed] == [w.array.shape for w in self._want]:
            self._excuse_ties(set(_displaced(pair_rows(self._want, replayed, self._tolerance))[0].tolist()))

    def _excuse_ties(self, movable: set[int]) -> None:
        if rows := {row for row in self._tied & movable if self.partner[row] in self._misplaced}:
            self.excused.append(f"{_rows(rows)} changed places between tied scores")
            self._misplaced -= set(self.partner[list(rows)].tolist())

    def describe(self) -> str:
        problems = (
            [f"the file has {len(self._got[0])} rows and eager {self._length}"] if self._needs_other_length else []
        )
        problems += [f"no partner for {_rows(self._missing)} of eager"] if self._missing else []
        problems += [f"no partner for {_rows(self._extra)} of the file"] if self._extra else []
        problems += [f"the file has {_rows(self._misplaced)} out of order"] if self._misplaced else []
        return "; ".join(problems)


class EntryDispute:
    """For a dense output, such as a map of labels, where each entry has a decision of its own."""

    def __init__(self, want: Wanted, got: Array, tolerance: float) -> None:
        self._want, self._got, self._slack = want.array, got, want.slack(tolerance)
        self._open = distance(want.array, got) > self._slack
        self.excused: list[str] = []
        self.churn = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self._open.any())

    def consider(self, replayed: Table, why: str, is_tie: bool) -> None:
        if replayed[0].shape == self._got.shape:
            changed = distance(self._want, replayed[0]) > self._slack
            self.churn = max(self.churn, float(changed.mean()) if is_tie and changed.sum() >= 3 else 0.0)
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
