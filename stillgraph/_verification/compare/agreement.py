"""How well an approximate file agrees with eager: which measures suit each output, and their figures on one sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stillgraph._base.manifest import Array, Manifest
from stillgraph._sources.cases import Case
from stillgraph._verification.compare.measures import Explained, Labels, Measure, NoiseToSignal, Share
from stillgraph._verification.compare.pairing import Table, pair_rows
from stillgraph._verification.compare.tolerance import Wanted, distance

F1, EDGES, SCORES = "F1 of paired rows", "1 - shift / side", "1 - error / score"
TOP_CLASS, EQUAL = "same top class", "equal entries, or F1 without the background"
SIGNAL, EXPLAINED = "1 - noise / signal", "R2 against a constant output"
_OVERLAP = 0.5
_ROW_TOLERANCE = 0.1  # for rows without a box
_MOST_COLUMNS = 8  # of a fixed-size table of boxes
_AFTER_SCORES = 6  # the column at which a table of boxes goes on with keypoints or coefficients
_NEAR_TIE = 0.1  # of the top class's lead over the mean
_UNRECOGNISABLE = 0.1  # noise power; logits that are further off agree on their top class by chance
_LOW_SCORE = 0.05  # the errors of lower scores are measured against this
_SAME_SCORE = 0.01  # of the highest; no threshold is set between scores that are so close
_MASK = 1e4  # a larger value that the file has exactly is a fill, and no signal
_MOST_DISTANCES = 1 << 24


@dataclass(frozen=True)
class _Column:
    name: str
    want: Array
    got: Array
    varying: Sequence[int]  # its axes that have a count

    def paired(self, rows: Array, others: Array) -> _Column:
        return _Column(self.name, self.want[rows], self.got[others], sorted({0, *self.varying}))


def measures(case: Case, got: Sequence[Array], manifest: Manifest) -> list[Measure]:
    """Outputs with one count are a table. So are those of one container that have a row for each of its boxes."""
    tables: dict[object, dict[int, _Column]] = {}
    logits = manifest.precision.logits if manifest.precision else []
    for place, (output, want) in enumerate(zip(manifest.outputs, case.outputs, strict=True)):
        count = output.counts[0] if output.counts else None
        varying = [axis for axis, name in enumerate(output.counts) if name]
        table = tables.setdefault(count or (case.tables[place], want.shape[:1]), {})
        table[place] = _Column(case.output_names[place], want, got[place], varying)
    found: list[Measure] = []
    for key, table in tables.items():
        columns = list(table.values())
        if isinstance(key, str) and not _follows_an_input(columns, case, manifest):
            found += _of_rows(columns)
        elif entries := _fixed_detections(columns):
            found += [measure for entry in entries for measure in _of_rows(entry, is_fixed=True)]
        else:
            found += [measure for place, column in table.items() for measure in _of_entries(column, place in logits)]
    return found


def _follows_an_input(columns: Sequence[_Column], case: Case, manifest: Manifest) -> bool:
    """With a row for each token or point, rows correspond by their places."""
    pairs = zip(manifest.inputs, case.inputs, strict=False)
    sizes = {size for given, x in pairs for count, size in zip(given.counts, x.shape, strict=False) if count}
    is_alike = len(columns[0].want) == len(columns[0].got) and len(columns[0].want) in sizes
    return is_alike and not any(_holds_boxes(column.want) for column in columns)


def _of_entries(column: _Column, is_logits: bool = False) -> Iterator[Measure]:
    name, want, got = column.name, column.want, column.got
    if want.dtype.kind != "f":
        yield Labels.of(name, EQUAL, want, got)
        return
    if want.shape != got.shape:
        shape = np.maximum(want.shape, got.shape)
        want, got = (np.pad(x, [(0, n - own) for n, own in zip(shape, x.shape, strict=True)]) for x in (want, got))
    is_finite = np.isfinite(want) & np.isfinite(got)
    counts = is_finite & ~((want == got) & (np.abs(want) >= _MASK))
    wanted, given = (np.where(counts, x, 0).astype(float) for x in (want, got))
    noise, signal = float(np.square(given - wanted).sum()), float(np.square(wanted).sum())
    if not np.array_equal(want[~is_finite], got[~is_finite], equal_nan=True):
        noise = signal = max(signal, 1.0)
    if is_logits and want.size:
        same = _has_top_class(want, got, wanted.mean(-1))
        yield Share(name, TOP_CLASS, float(same.sum()) if noise <= _UNRECOGNISABLE * signal else 0.0, same.size)
    else:
        yield NoiseToSignal(name, SIGNAL, noise, signal)
    yield Explained.of(name, EXPLAINED, wanted, given, column.varying)


def _has_top_class(want: Array, got: Array, mean: Array) -> Array:
    """Where eager all but ties, either class is right."""
    top, chosen = want.max(-1), np.take_along_axis(want, got.argmax(-1)[..., None], -1)[..., 0]
    with np.errstate(invalid="ignore"):
        is_tied = np.isfinite(top) & (top - chosen <= _NEAR_TIE * (top - mean))
    return np.ravel((want.argmax(-1) == got.argmax(-1)) | is_tied)


def _holds_boxes(column: Array) -> bool:
    if column.dtype.kind != "f" or column.ndim != 2 or column.shape[1] < 4:
        return False
    return bool((column[:, 2:4] >= column[:, :2]).all())


def _fixed_detections(columns: Sequence[_Column]) -> list[list[_Column]]:
    """For a table of boxes with a fixed length, or a batch of them: each without its rows of zeros."""
    for batched in (False, True):
        if any(x.want.ndim < 1 + batched or x.want.shape != x.got.shape for x in columns):
            continue
        entries = [columns]
        if batched:
            entries = [
                [_Column(x.name, x.want[at], x.got[at], [axis - 1 for axis in x.varying if axis]) for x in columns]
                for at in range(len(columns[0].want))
            ]
        first = [x.want for x in entries[0]] if entries else []
        place = next((at for at, x in enumerate(first) if _holds_boxes(x) and x.shape[1] <= _MOST_COLUMNS), None)
        if place is not None and len({len(column) for column in first}) == 1 and len(first[0]) >= 4:
            return [_real_rows(entry, entry[place]) for entry in entries]
    return []


def _real_rows(columns: Sequence[_Column], boxes: _Column) -> list[_Column]:
    rows, others = (np.flatnonzero(x[:, :4].any(1)) for x in (boxes.want, boxes.got))
    return [column.paired(rows, others) for column in columns]


def _of_rows(columns: Sequence[_Column], is_fixed: bool = False) -> Iterator[Measure]:
    """Pairing is lenient, so the rows that pair are then compared in their values."""
    want, got = [x.want for x in columns], [x.got for x in columns]
    place = next((at for at, column in enumerate(want) if _holds_boxes(column)), None)
    if place is None:
        partner = pair_rows([Wanted(column) for column in want], got, _ROW_TOLERANCE)
        rows = np.flatnonzero(partner >= 0)
    else:
        rows, others = _pair_boxes(want, got, place)
    yield Share(", ".join(x.name for x in columns), F1, 2.0 * len(rows), len(want[0]) + len(got[0]))
    if not len(rows):
        return
    if place is None:
        floats = [x for x in columns if x.want.dtype.kind == "f"]
        pairs = _nearest(floats, rows) if floats else ()
        yield from (found for x in floats for found in _of_entries(x.paired(*pairs)) if found.kind == EXPLAINED)
        return
    for at, column in enumerate(x.paired(rows, others) for x in columns):
        if at == place:
            yield from _of_boxes(column, is_fixed)
        elif column.want.ndim > 1:
            yield from _of_entries(column)
        elif column.want.dtype.kind == "f":
            yield from _of_scores(column.name, column.want, column.got)


def _of_scores(name: str, want: Array, got: Array) -> Iterator[Measure]:
    errors, sizes = distance(want, got), np.maximum(np.abs(_finite(want)), _LOW_SCORE)
    yield Share(
        name, SCORES, float(sizes.sum() - np.where(np.isfinite(errors), errors, sizes).sum()), float(sizes.sum())
    )
    yield replace(Explained.of(name, EXPLAINED, _finite(want), _finite(got), [0]), negligible=_SAME_SCORE)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0).astype(float)


def _of_boxes(table: _Column, is_fixed: bool) -> Iterator[Measure]:
    """Rows that pair. After the box come its score and the like, and its label, which is equal."""
    want, got = _finite(table.want[:, :4]), _finite(table.got[:, :4])
    sides = np.tile(want[:, 2:] - want[:, :2], 2)
    shifts = (np.abs(got - want) / np.where(sides > 0, sides, 1)).max(1)
    yield Share(table.name, EDGES, float((1 - shifts).sum()), len(want))
    if is_fixed:  # they may be no boxes at all
        yield Explained.of(table.name, EXPLAINED, want, got, [0])
    for at in range(4, min(table.want.shape[1], _AFTER_SCORES)):
        if not (_are_whole(table.want[:, at]) and _are_whole(table.got[:, at])):
            yield from _of_scores(f"{table.name}[:, {at}]", table.want[:, at], table.got[:, at])
    if table.want.shape[1] > _AFTER_SCORES:
        rest = table.want[:, _AFTER_SCORES:], table.got[:, _AFTER_SCORES:]
        yield from _of_entries(_Column(f"{table.name}[:, {_AFTER_SCORES}:]", *rest, [0]))


def _are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _nearest(columns: Sequence[_Column], rows: Array) -> tuple[Array, Array]:
    """Some of eager's `rows`, and the file's nearest to each. A row that comes or goes moves all after it."""
    from scipy.spatial.distance import cdist

    want = np.hstack([_finite(x.want).reshape(len(x.want), -1) for x in columns])
    got = np.hstack([_finite(x.got).reshape(len(x.got), -1) for x in columns])
    rows = rows[:: len(rows) * got.size // _MOST_DISTANCES + 1]
    spread = np.where(want.std(0) > 0, want.std(0), 1)
    return rows, cdist(want[rows] / spread, got / spread, "sqeuclidean").argmin(1)


def _pair_boxes(want: Table, got: Table, place: int) -> tuple[Array, Array]:
    from scipy.optimize import linear_sum_assignment

    a, b = want[place][:, None].astype(float), got[place][None].astype(float)
    shared = (np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:4] - a[..., :2]).prod(-1) + (b[..., 2:4] - b[..., :2]).prod(-1) - shared
    is_pair = ((shared >= _OVERLAP * union) & (shared > 0)) | (a[..., :4] == b[..., :4]).all(-1)
    columns = [(w, g) for w, g in zip(want, got, strict=True) if w.ndim == 1 and w.dtype.kind != "f"]
    columns += [
        (w, g) for w, g in zip(want[place].T[4:], got[place].T[4:], strict=True) if _are_whole(w) and _are_whole(g)
    ]
    for labels, others in columns:
        is_pair &= labels[:, None] == others[None]
    closeness = np.where(is_pair, 1 + shared / np.where(union > 0, union, 1) / (len(a) + 1), 0)
    rows, partners = linear_sum_assignment(closeness, maximize=True)
    return rows[is_pair[rows, partners]], partners[is_pair[rows, partners]]
