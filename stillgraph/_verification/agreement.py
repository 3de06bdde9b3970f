"""How well an approximate file agrees with eager, as a number from 0 to 1 for each output, pooled over samples."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stillgraph._base.manifest import Array, Manifest
from stillgraph._verification.cases import Case
from stillgraph._verification.pairing import Table, pair_rows
from stillgraph._verification.tolerance import Wanted

F1, TOP_CLASS, EQUAL, SIGNAL = "F1 of paired rows", "same top class", "equal entries", "1 - noise / signal"
_OVERLAP = 0.5
_ROW_TOLERANCE = 0.1  # for rows without a box
_MOST_COLUMNS = 8  # of a fixed-size table of boxes
_UNRECOGNISABLE = 0.1  # noise power; logits that are further off agree on their top class by chance


@dataclass
class Measure:
    outputs: str
    kind: str
    part: float = 0.0  # what agrees; for `SIGNAL`, the power of the noise
    whole: float = 0.0

    @property
    def value(self) -> float:
        if self.kind == SIGNAL:
            return max(1 - (self.part / self.whole) ** 0.5, 0.0) if self.whole else float(not self.part)
        return self.part / self.whole if self.whole else 1.0


def pooled(measures: Collection[Measure]) -> list[Measure]:
    totals: dict[tuple[str, str], Measure] = {}
    for measure in measures:
        total = totals.setdefault((measure.outputs, measure.kind), Measure(measure.outputs, measure.kind))
        total.part, total.whole = total.part + measure.part, total.whole + measure.whole
    return list(totals.values())


def measures(case: Case, got: Sequence[Array], manifest: Manifest) -> list[Measure]:
    """Outputs with one count are a table. So are those of one container that have a row for each of its boxes."""
    tables: dict[object, list[int]] = {}
    logits = manifest.precision.logits if manifest.precision else []
    for place, (output, array) in enumerate(zip(manifest.outputs, case.outputs, strict=True)):
        count = output.counts[0] if output.counts else None
        tables.setdefault(count or (case.tables[place], array.shape[:1]), []).append(place)
    found: list[Measure] = []
    for key, places in tables.items():
        names = [case.output_names[place] for place in places]
        want, given = [case.outputs[place] for place in places], [got[place] for place in places]
        if isinstance(key, str):
            found += _of_rows(names, want, given)
        elif entries := _fixed_detections(want, given):
            found += [measure for entry in entries for measure in _of_rows(names, *entry)]
        else:
            is_logits = [place in logits for place in places]
            found += map(_of_entries, names, want, given, is_logits)
    return found


def _of_entries(name: str, want: Array, got: Array, is_logits: bool = False) -> Measure:
    if want.shape != got.shape:
        shared = tuple(slice(min(m, n)) for m, n in zip(want.shape, got.shape, strict=True))
        padded = [np.zeros(np.maximum(want.shape, got.shape), want.dtype) for _ in range(2)]
        for target, source in zip(padded, (want, got), strict=True):
            target[tuple(map(slice, source.shape))] = source
        if want.dtype.kind != "f":
            return Measure(name, EQUAL, float((want[shared] == got[shared]).sum()), padded[0].size)
        want, got = padded
    if want.dtype.kind != "f":
        return Measure(name, EQUAL, float((want == got).sum()), want.size)
    is_finite = np.isfinite(want) & np.isfinite(got)
    wanted, given = want[is_finite].astype(float), got[is_finite].astype(float)
    noise, signal = float(np.square(given - wanted).sum()), float(np.square(wanted).sum())
    if not np.array_equal(want[~is_finite], got[~is_finite], equal_nan=True):
        noise = signal = max(signal, 1.0)
    if is_logits and want.size:
        same = (want.argmax(-1) == got.argmax(-1)).ravel()
        return Measure(name, TOP_CLASS, float(same.sum()) if noise <= _UNRECOGNISABLE * signal else 0.0, same.size)
    return Measure(name, SIGNAL, noise, signal)


def _holds_boxes(column: Array) -> bool:
    if column.dtype.kind != "f" or column.ndim != 2 or column.shape[1] < 4:
        return False
    return bool((column[:, 2:4] >= column[:, :2]).all())


def _fixed_detections(want: Table, got: Table) -> list[tuple[Table, Table]]:
    """For a table of boxes with a fixed length, or a batch of them: each without its rows of zeros."""
    for batched in (False, True):
        if any(column.ndim < 1 + batched for column in want) or [w.shape for w in want] != [g.shape for g in got]:
            continue
        entries = (
            [([w[at] for w in want], [g[at] for g in got]) for at in range(len(want[0]))] if batched else [(want, got)]
        )
        first = entries[0][0] if entries else []
        place = next((at for at, x in enumerate(first) if _holds_boxes(x) and x.shape[1] <= _MOST_COLUMNS), None)
        if place is not None and len({len(column) for column in first}) == 1 and len(first[0]) >= 4:
            return [(_real_rows(w, place), _real_rows(g, place)) for w, g in entries]
    return []


def _real_rows(table: Table, boxes: int) -> Table:
    return [column[table[boxes][:, :4].any(1)] for column in table]


def _of_rows(names: Sequence[str], want: Table, got: Table) -> Iterator[Measure]:
    """Paired rows are also compared in what did not pair them, such as masks."""
    place = next((at for at, column in enumerate(want) if _holds_boxes(column)), None)
    if place is None:
        partner = pair_rows([Wanted(column) for column in want], got, _ROW_TOLERANCE)
        rows = np.flatnonzero(partner >= 0)
        others = partner[rows]
    else:
        rows, others = _pair_boxes(want, got, place)
    yield Measure(", ".join(names), F1, 2.0 * len(rows), len(want[0]) + len(got[0]))
    for at, (name, w, g) in enumerate(zip(names, want, got, strict=True)):
        if place is not None and at != place and w.ndim > 1:
            yield _of_entries(name, w[rows], g[others])


def _pair_boxes(want: Table, got: Table, place: int) -> tuple[Array, Array]:
    from scipy.optimize import linear_sum_assignment

    a, b = want[place][:, None].astype(float), got[place][None].astype(float)
    shared = (np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:4] - a[..., :2]).prod(-1) + (b[..., 2:4] - b[..., :2]).prod(-1) - shared
    is_pair = ((shared >= _OVERLAP * union) & (shared > 0)) | (a[..., :4] == b[..., :4]).all(-1)
    columns = [(w, g) for w, g in zip(want, got, strict=True) if w.ndim == 1 and w.dtype.kind != "f"]
    columns += [
        (w, g)
        for w, g in zip(want[place].T[4:], got[place].T[4:], strict=True)
        if not (w % 1).any() and not (g % 1).any()
    ]
    for labels, others in columns:
        is_pair &= labels[:, None] == others[None]
    closeness = np.where(is_pair, 1 + shared / np.where(union > 0, union, 1) / (len(a) + 1), 0)
    rows, partners = linear_sum_assignment(closeness, maximize=True)
    return rows[is_pair[rows, partners]], partners[is_pair[rows, partners]]
