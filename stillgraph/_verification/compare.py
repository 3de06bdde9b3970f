"""Compares a file's outputs with eager's: by position, then by rows, then with evidence from replays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stillgraph._manifest import Array
from stillgraph._verification import tolerance as tol
from stillgraph._verification.cases import Case, Replay
from stillgraph._verification.disputes import Dispute, EntryDispute, RowDispute
from stillgraph._verification.pairing import Table
from stillgraph._verification.report import OutputResult, Status

_TIED_MARGIN = 1e-5
_TIED_CHURN = 0.1  # when so small a margin changes this share of eager's rows, they are ties
_NOISE_FACTOR = 8  # two implementations may differ this many times as much as eager does from itself
_MOST_NOISE = 1e-5  # of the inputs' magnitude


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
        self.excuse: str | None = None
        self.rows: RowDispute | None = None
        self.ways: list[list[Dispute]] = []
        self.matches = self._all_agree(self.want)
        pairs = list(zip(self.want, self.got, strict=True))
        if self.matches:
            return
        if all(w.ndim == g.ndim > 0 and w.shape[1:] == g.shape[1:] for w, g in pairs):
            self.rows = RowDispute(self.want, self.got, tolerance)
            self.ways.append([self.rows])
        batch = self.want[0].shape[:1]
        is_batch = all(w.ndim == g.ndim > 1 and g.shape[:1] == batch for w, g in pairs)
        if is_batch and batch[0] <= 64 and len({(w.shape[1], g.shape[1]) for w, g in pairs}) == 1:
            parts = [functools.partial(_batch_entry, entry) for entry in range(batch[0])]
            self.ways.append([RowDispute(self.want, self.got, tolerance, part) for part in parts])
        if len(pairs) == 1 and self.want[0].shape == self.got[0].shape:
            self.ways.append([EntryDispute(self.want[0], self.got[0], tolerance)])

    def _all_agree(self, other: Table) -> bool:
        return all(tol.agree(w, g, self.tolerance) for w, g in zip(other, self.got, strict=True))

    @property
    def excuses(self) -> list[str] | None:
        """None while the difference is not explained."""
        if self.matches or self.excuse:
            return [self.excuse] if self.excuse else []
        way = next((way for way in self.ways if not any(dispute.is_open for dispute in way)), None)
        return None if way is None else [excuse for dispute in way for excuse in dispute.excused]

    def consider(self, replay: Replay, input_magnitude: float) -> None:
        replayed = [replay.outputs[place] for place in self.places]
        if not replay.margin:
            if all(
                self._within_noise(*three, input_magnitude) for three in zip(self.want, self.got, replayed, strict=True)
            ):
                self.excuse = "the difference is of the size of eager's own rounding noise"
            return
        why = f"a decision within {replay.margin:g} of its threshold: {'; '.join(replay.flipped[:3])}"
        if self._all_agree(replayed):
            self.excuse = f"eager gives the same with {why}"
            return
        for way in self.ways:
            for dispute in way:
                churn = dispute.churn
                dispute.consider(replayed, why)
                dispute.churn = dispute.churn if replay.margin <= _TIED_MARGIN else churn

    def _within_noise(self, want: Array, got: Array, noisy: Array, input_magnitude: float) -> bool:
        if tol.agree(want, got, self.tolerance):
            return True
        if not want.shape == got.shape == noisy.shape:
            return False
        scale = tol.magnitude(want)
        error, noise = (tol.row_errors(want, other, scale)[0].max(initial=0) for other in (got, noisy))
        return bool(
            error <= _NOISE_FACTOR * noise <= max(_MOST_NOISE * input_magnitude, 10 * self.tolerance * scale.max())
        )

    @property
    def is_tied(self) -> bool:
        return any(dispute.churn >= _TIED_CHURN for way in self.ways[:2] for dispute in way)

    def problem(self) -> str:
        still_open = [dispute for way in self.ways for dispute in way if dispute.is_open]
        if still_open:
            return (still_open[-1] if isinstance(still_open[-1], EntryDispute) else still_open[0]).describe()
        return (
            f"the file has the shapes {[list(g.shape) for g in self.got]}, eager {[list(w.shape) for w in self.want]}"
        )

    def results(self, names: Sequence[str]) -> dict[int, OutputResult]:
        """Errors are between partners where rows were excused, and else by position."""
        found = {}
        for place, want, got in zip(self.places, self.want, self.got, strict=True):
            result = found[place] = OutputResult(names[place], str(want.dtype), list(want.shape), self.tolerance)
            scale = tol.magnitude(want)
            if self.rows and (want.shape != got.shape or self.excuses is not None):
                paired = np.flatnonzero(self.rows.partner >= 0)
                want, got = want[paired], got[self.rows.partner[paired]]
            if want.shape == got.shape:
                result.record(*tol.row_errors(want, got, scale))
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
    if not strict and any(group.excuses is None for group in groups):
        _hear_replays(case, groups)

    results = {place: result for group in groups for place, result in group.results(case.output_names).items()}
    unexplained = [group for group in groups if group.excuses is None or (strict and not group.matches)]
    return Comparison(
        "pass" if not unexplained else "unknown" if all(group.is_tied for group in unexplained) else "fail",
        [f"{group.label}: {'; '.join(group.excuses or [group.problem()])}" for group in unexplained],
        [f"{group.label}: {excuse}" for group in groups if group not in unexplained for excuse in group.excuses or ()],
        [results[place] for place in range(len(pairs))],
    )


def _hear_replays(case: Case, groups: list[_Group]) -> None:
    input_magnitude = max([1.0, *(float(tol.magnitude(x).max()) for x in case.inputs)])
    for replay in case.replays():
        if [x.dtype for x in replay.outputs] == [x.dtype for x in case.outputs]:
            for group in groups:
                if group.excuses is None:
                    group.consider(replay, input_magnitude)
        if all(group.excuses is not None for group in groups):
            return
