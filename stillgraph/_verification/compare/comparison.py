"""Compares a file's outputs with eager's: by position, then by rows, then with evidence from replays."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stillgraph._base.manifest import Array
from stillgraph._sources.cases import (
    ALL_TIED,
    HALF_PRECISION,
    INTEGER_KERNELS,
    NEXT_LEVEL,
    NOISE_RUNS,
    OPEN_SIGNS,
    TIES,
    Case,
    Replay,
)
from stillgraph._verification.compare import tolerance as tol
from stillgraph._verification.compare.conditioning import NOISE_FACTOR, OTHER_ROUNDING, Instability
from stillgraph._verification.compare.disputes import Dispute, EntryDispute, RowDispute
from stillgraph._verification.compare.levels import LevelNoise
from stillgraph._verification.compare.pairing import Table, pair_rows
from stillgraph._verification.reports.report import OutputResult, Status

_OPEN_CHOICES = {TIES: "another order of ties", OPEN_SIGNS: "other signs or another basis, which torch leaves open"}
_LARGE_PART, _MANY = 0.1, 64  # of the rows or entries of an output that has that many
_TIED_MARGIN = 1e-5
_TIED_CHURN = 0.1  # when so small a margin changes this share of eager's rows, they are ties
_FEWEST_UNTIED = 3  # wrong entries; fewer may have stayed in place through all replays by chance
_MOST_CANCELLED = 1e-5  # of the inputs' or the output's magnitude
_MASK = 1e4  # a larger value is taken for a mask, and not for a term that cancels
_MOST_NOISE = 0.05  # rows that move further are other rows
_TRUSTED_NOISE = 10  # times the tolerance; where eager is noisier than that, a check cannot tell


@dataclass
class Comparison:
    status: Status
    problems: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    outputs: list[OutputResult] = field(default_factory=list)


def _batch_entry(entry: int, table: Table) -> Table:
    return [column[entry] for column in table]


class _Group:
    """Outputs whose rows belong together, and the ways in which their difference might be explained."""

    def __init__(self, case: Case, got: Sequence[Array], places: list[int], tolerance: float) -> None:
        self.places, self.tolerance = places, tolerance
        self.label = ", ".join(case.output_names[place] for place in places)
        self.want, self.got = [case.outputs[place] for place in places], [got[place] for place in places]
        self.wanted = [tol.Wanted(array) for array in self.want]
        self.excuse: str | None = None
        self.note: str | None = None
        self.rows: RowDispute | None = None
        self.ways: list[list[Dispute]] = []
        self.is_noisy = self.is_half = self._all_tie = False
        self._instability, self._is_derived = Instability(self.wanted, tolerance), case.derived
        self.noises: list[float] = []
        self._levels = LevelNoise(self.want)
        self._unmoved: list[Array | None] = [np.asarray(True) for _ in self.want]  # entries that no replay has changed
        self.matches = all(w.agrees(g, tolerance) for w, g in zip(self.wanted, self.got, strict=True))
        pairs = list(zip(self.want, self.got, strict=True))
        if self.matches:
            return
        if all(w.ndim == g.ndim > 0 and w.shape[1:] == g.shape[1:] for w, g in pairs):
            self.rows = RowDispute(self.wanted, self.got, tolerance)
            self.ways.append([self.rows])
        batch = self.want[0].shape[:1]
        is_batch = all(w.ndim == g.ndim > 1 and g.shape[:1] == batch for w, g in pairs)
        if is_batch and batch[0] <= 64 and len({(w.shape[1], g.shape[1]) for w, g in pairs}) == 1:
            parts = [functools.partial(_batch_entry, entry) for entry in range(batch[0])]
            self.ways.append([RowDispute(self.wanted, self.got, tolerance, part) for part in parts])
        if len(pairs) == 1 and self.want[0].shape == self.got[0].shape:
            self.ways.append([EntryDispute(self.wanted[0], self.got[0], tolerance)])

    def _all_agree(self, other: Table) -> bool:
        return all(tol.agree(w, g, self.tolerance) for w, g in zip(other, self.got, strict=True))

    def share_unlike(self, other: Table) -> float:
        """Of the rows that have no partner in eager's, or there; 0 for a table of a few, where one is a large share."""
        pairs = list(zip(self.want, other, strict=True))
        if not all(w.ndim == x.ndim and w.shape[1:] == x.shape[1:] for w, x in pairs):
            return 1.0
        if len({len(x) for x in other if x.ndim}) == 1 and len(self.want[0]) + len(other[0]) >= _MANY:
            paired = int((pair_rows(self.wanted, other, self.tolerance) >= 0).sum())
            return 1 - 2 * paired / (len(self.want[0]) + len(other[0]))
        triples = zip(self.wanted, self.want, other, strict=True)
        large = [(wanted, w, x) for wanted, w, x in triples if w.shape == x.shape and w.size >= _MANY]
        return max((float((tol.distance(w, x) > y.slack(self.tolerance)).mean()) for y, w, x in large), default=0.0)

    @property
    def excuses(self) -> list[str] | None:
        """None while the difference is not explained."""
        if self.matches or self.excuse:
            return [self.excuse] if self.excuse else []
        way = next((way for way in self.ways if not any(dispute.is_open for dispute in way)), None)
        return None if way is None else [excuse for dispute in way for excuse in dispute.excused]

    def consider(self, replay: Replay, input_magnitude: float) -> None:
        replayed = [replay.outputs[place] for place in self.places]
        if INTEGER_KERNELS in replay.flipped:
            if self._all_agree(replayed):
                self.excuse, self.rows = f"eager gives the same in {INTEGER_KERNELS}", None
            return
        if not replay.margin and self._levels.has_moved:  # last bits flip levels too, and those have their own bound
            return
        if not replay.margin and self.rows and HALF_PRECISION not in replay.flipped:
            self.rows.consider_rounding(replayed)
        if OTHER_ROUNDING in replay.flipped:
            self._instability.add(replayed)
            return
        if not replay.margin:
            self._consider_noise(replayed, HALF_PRECISION in replay.flipped, input_magnitude)
            return
        if NEXT_LEVEL in replay.flipped:
            self._levels.add(replayed)
            if self._levels.covers(self.got):
                self.excuse, self.rows = f"the errors are as large as those of {NEXT_LEVEL} in the original", None
                return
        self._unmoved = [
            unmoved & (tol.distance(w.array, r) <= w.slack(self.tolerance))
            if unmoved is not None and w.array.shape == r.shape
            else None
            for unmoved, w, r in zip(self._unmoved, self.wanted, replayed, strict=True)
        ]
        kind = _OPEN_CHOICES.get(replay.margin, f"a decision within {replay.margin:g} of its threshold")
        why = f"{kind}: {'; '.join(replay.flipped[:3])}"
        is_tie = OPEN_SIGNS != replay.margin <= _TIED_MARGIN and not self._levels.has_moved
        if self._all_agree(replayed):
            self._all_tie |= ALL_TIED in replay.flipped  # then the ranking has not been checked at all
            if ALL_TIED not in replay.flipped:
                if self.rows:
                    self.rows.consider(replayed, why, is_tie)
                if self.excuses is None:
                    self.excuse = f"eager gives the same with {why}"
            return
        for way in self.ways:
            for dispute in way:
                dispute.consider(replayed, why, is_tie)

    def _consider_noise(self, noisy: Table, is_half: bool, input_magnitude: float) -> None:
        if is_half:
            self.is_half |= not all(map(np.array_equal, self.want, noisy))
            return
        self.noises.append(self._relative_noise(noisy))
        triples = zip(self.wanted, self.got, noisy, strict=True)
        if all(self._cancels_alike(*triple, input_magnitude) for triple in triples):
            self.excuse, self.rows = "the errors are no larger than eager's own rounding noise", None

    def _cancels_alike(self, wanted: tol.Wanted, got: Array, noisy: Array, input_magnitude: float) -> bool:
        """For entries that are small because large terms cancel. Those that are as small show eager's noise."""
        want = wanted.array
        if not want.shape == got.shape == noisy.shape:
            return False
        errors, slack = tol.distance(want, got), wanted.slack(self.tolerance)
        is_off = errors > slack
        if not is_off.any():
            return True
        noise = tol.distance(want, noisy)[slack <= 2 * slack[is_off].max()].max()
        most = _MOST_CANCELLED * max(input_magnitude, min(wanted.scale.largest, _MASK))
        return bool(errors[is_off].max() <= NOISE_FACTOR * noise <= most)

    def _relative_noise(self, noisy: Table) -> float:
        if any(w.ndim != n.ndim for w, n in zip(self.want, noisy, strict=True)):
            return 0.0
        wanted = [w if w.array.ndim else tol.Wanted(np.atleast_1d(w.array)) for w in self.wanted]
        noisy = [np.atleast_1d(array) for array in noisy]
        if len({len(array) for array in noisy}) > 1:
            return 0.0
        partner = pair_rows(wanted, noisy, _MOST_NOISE)
        paired = np.flatnonzero(partner >= 0)
        errors = (w.row_errors(n, paired, partner[paired])[1] for w, n in zip(wanted, noisy, strict=True))
        return max(float(error.max(initial=0)) for error in errors)

    @property
    def noise(self) -> float:
        """How far eager moves when its inputs move by one bit. The median, since one run may flip a decision."""
        return float(np.median(self.noises)) if self.noises else 0.0

    @property
    def is_tied(self) -> bool:
        is_churned = any(dispute.churn >= _TIED_CHURN for way in self.ways[:2] for dispute in way)
        left = ([dispute for dispute in way if dispute.is_open] for way in self.ways)
        is_other_choice = any(way and all(isinstance(x, RowDispute) and x.is_other_choice for x in way) for way in left)
        return self._all_tie or ((is_churned or is_other_choice) and not self._differs_where_nothing_ties())

    @property
    def is_unstable(self) -> bool:
        return self._instability.explains(self.got, self._is_derived) or self._levels.leaves_open(self.got)

    def _differs_where_nothing_ties(self) -> bool:
        for unmoved, wanted, got in zip(self._unmoved, self.wanted, self.got, strict=True):
            if unmoved is not None and unmoved.shape == got.shape:
                is_off = (tol.distance(wanted.array, got) > wanted.slack(self.tolerance))[unmoved]
                if is_off.sum() >= max(len(is_off) / 2, _FEWEST_UNTIED):
                    return True
        return False

    def problem(self) -> str:
        if self.is_noisy and not self.is_tied:
            return f"eager itself moves by {self.noise:.1g} when its inputs change in their last bit"
        why = "rounding decides eager's own result; " * (self.is_tied or self.is_unstable)
        why = "too many scores tie; " if self.is_tied and not self._levels.has_moved else why
        return why + self._difference()

    def _difference(self) -> str:
        still_open = [dispute for way in self.ways for dispute in way if dispute.is_open]
        if still_open:
            return (still_open[-1] if isinstance(still_open[-1], EntryDispute) else still_open[0]).describe()
        return (
            f"the file has the shapes {[list(g.shape) for g in self.got]}, eager {[list(w.shape) for w in self.want]}"
        )

    def results(self, names: Sequence[str]) -> dict[int, OutputResult]:
        """Errors are between partners where rows were excused or their numbers differ, and else by position."""
        found = {}
        for place, wanted, got in zip(self.places, self.wanted, self.got, strict=True):
            want = wanted.array
            result = found[place] = OutputResult(names[place], str(want.dtype), list(want.shape), self.tolerance)
            if self.rows and (self.excuses is not None or want.shape != got.shape):
                paired = np.flatnonzero(self.rows.partner >= 0)
                result.record(*wanted.row_errors(got, paired, self.rows.partner[paired]))
                if self.excuses is None:  # the histogram stays, but no tolerance makes up for a missing row
                    result.max_error = result.passes_at = None
            elif want.shape == got.shape:
                result.record(*wanted.row_errors(got))
        return found


def compare(case: Case, got: Sequence[Array], tolerance: float | None = None, strict: bool = False) -> Comparison:
    if len(got) != len(case.outputs):
        return Comparison("fail", [f"the file has {len(got)} outputs, and eager {len(case.outputs)} tensors"])
    pairs = list(zip(case.outputs, got, strict=True))
    if wrong := [
        f"{name}: the file gives {getattr(g, 'dtype', 'a sequence')}, eager {w.dtype}"
        for name, (w, g) in zip(case.output_names, pairs, strict=True)
        if w.dtype != getattr(g, "dtype", None)
    ]:
        return Comparison("fail", wrong)

    members: dict[object, list[int]] = {}
    for place, (w, g) in enumerate(pairs):
        members.setdefault((case.tables[place], len(w), len(g)) if w.ndim and g.ndim else place, []).append(place)
    groups = [
        _Group(case, got, places, tolerance or tol.default_for([*case.inputs, *(got[place] for place in places)]))
        for places in members.values()
    ]
    if not strict and any(group.excuses is None for group in groups) and not _is_beyond_all_excuse(case, groups):
        _hear_replays(case, groups, replays := iter(case.replays()))
        for place, group in enumerate(groups):
            if group.excuses is None and group.is_half and tolerance is None and group.tolerance < tol.HALF:
                group = groups[place] = _Group(case, got, group.places, tol.HALF)
                group.note = f"{HALF_PRECISION}, so the tolerance is {tol.HALF:g}"
                _hear_replays(case, [group], iter(case.replays()))
            _allow_for_noise(case, got, group)
        _hear_replays(case, groups, replays)  # the costliest come last, and excuse only the order of ties

    results = {place: result for group in groups for place, result in group.results(case.output_names).items()}
    unexplained = [group for group in groups if group.excuses is None or (strict and not group.matches)]
    return Comparison(
        "pass"
        if not unexplained
        else "unknown"
        if all(group.is_tied or group.is_noisy or group.is_unstable for group in unexplained)
        else "fail",
        [f"{group.label}: {'; '.join(group.excuses or [group.problem()])}" for group in unexplained],
        [
            f"{group.label}: {excuse}"
            for group in groups
            if group not in unexplained
            for excuse in filter(None, [group.note, *(group.excuses or ())])
        ],
        [results[place] for place in range(len(pairs))],
    )


def _is_beyond_all_excuse(case: Case, groups: Sequence[_Group]) -> bool:
    """Whether a large part of some output is wrong, and many times more than the widest replays can move at all."""
    wrong = {group: group.share_unlike(group.got) for group in groups if group.excuses is None}
    moved = {group: 0.0 for group, share in wrong.items() if share >= _LARGE_PART}
    is_probed = False
    for probe in case.probes() if moved else ():
        if {HALF_PRECISION, NEXT_LEVEL} & set(probe.flipped) or len(probe.outputs) != len(case.outputs):
            return False
        is_probed = OTHER_ROUNDING in probe.flipped  # that is the last one
        for group in moved:
            moved[group] += group.share_unlike([probe.outputs[place] for place in group.places])
        if all(NOISE_FACTOR * share >= wrong[group] for group, share in moved.items()):
            return False
    return is_probed


def _allow_for_noise(case: Case, got: Sequence[Array], group: _Group) -> None:
    """On some inputs a network amplifies rounding, in eager as much as in the file."""
    tolerance = NOISE_FACTOR * group.noise
    if group.excuses is not None or tolerance <= group.tolerance:
        return
    trusted = min(tolerance, _TRUSTED_NOISE * group.tolerance)
    for allowed in sorted({trusted, tolerance}):
        lenient = _Group(case, got, group.places, allowed)
        _hear_replays(case, [lenient], iter(case.replays()))
        if lenient.excuses is not None:
            group.is_noisy = allowed > trusted
            if not group.is_noisy:
                group.excuse = f"eager itself moves by {group.noise:.1g} when its inputs change in their last bit"
                group.rows = lenient.rows
            return


def _hear_replays(case: Case, groups: list[_Group], replays: Iterator[Replay]) -> None:
    """Until all are excused, or up to the last one that tells eager's noise."""
    if all(group.excuses is not None for group in groups):
        return
    floats = (np.abs(x) for x in case.inputs if x.dtype.kind == "f")
    input_magnitude = max([1.0, *(min(float(x.max(initial=0, where=np.isfinite(x))), _MASK) for x in floats)])
    for replay in replays:
        if [x.dtype for x in replay.outputs] == [x.dtype for x in case.outputs]:
            for group in groups:
                if group.excuses is None:
                    group.consider(replay, input_magnitude)
        is_noise_known = not replay.flipped and any(len(group.noises) == NOISE_RUNS for group in groups)
        if is_noise_known or all(group.excuses is not None for group in groups):
            return
