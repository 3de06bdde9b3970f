"""Figures from 0 to 1 that are pooled over samples. A file that ignores its input must not score well in all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillgraph._base.manifest import Array

_ROUNDING = 1e-6
_FEWEST_FREE = 3  # degrees of freedom; fewer values lie close together by chance
_FEWEST_IN_SLICE = 8
_GAP = 8  # slices that vary this many times less are of another kind, as scores beside boxes are
_LEAST_SHARE, _LEAST_PEAK = 1 / 16, 0.01  # less is a dead channel, or the score of a class that never occurs


@dataclass(frozen=True)
class Measure:
    outputs: str
    kind: str

    @property
    def value(self) -> float:
        raise NotImplementedError

    @property
    def key(self) -> Hashable:
        """Measures with one key are pooled."""
        return self.outputs, self.kind

    def merged(self, other: Any) -> Measure:
        raise NotImplementedError

    def value_among(self, total: Any) -> float:
        """For a group of the samples, where `total` is pooled over all."""
        return self.value


def by_group(groups: Mapping[str, Sequence[Measure]]) -> Iterator[tuple[str, Measure, float]]:
    totals = {total.key: total for total in pooled(x for found in groups.values() for x in found)}
    return ((group, x, x.value_among(totals[x.key])) for group, found in groups.items() for x in found)


def pooled(measures: Iterable[Measure]) -> list[Measure]:
    totals: dict[Hashable, Measure] = {}
    for measure in measures:
        totals[measure.key] = totals[measure.key].merged(measure) if measure.key in totals else measure
    return list(totals.values())


@dataclass(frozen=True)
class Share(Measure):
    part: float
    whole: float

    @property
    def value(self) -> float:
        return max(self.part / self.whole, 0.0) if self.whole else 1.0

    def merged(self, other: Share) -> Share:
        return replace(self, part=self.part + other.part, whole=self.whole + other.whole)


class NoiseToSignal(Share):
    """`part` and `whole` are their powers."""

    @property
    def value(self) -> float:
        return max(1 - float(np.sqrt(self.part / self.whole)), 0.0) if self.whole else float(not self.part)


@dataclass(frozen=True)
class Labels(Measure):
    """The share of equal entries, or if less the F1 of those that are not eager's commonest label."""

    wanted: Counter[int]
    given: Counter[int]
    equal: Counter[int]

    @classmethod
    def of(cls, outputs: str, kind: str, want: Array, got: Array) -> Labels:
        shared = tuple(map(slice, np.minimum(want.shape, got.shape).astype(int)))
        return cls(outputs, kind, *map(_counted, (want, got, want[shared][want[shared] == got[shared]])))

    @property
    def value(self) -> float:
        if not self.wanted:
            return float(not self.given)
        share = self.equal.total() / max(self.wanted.total(), self.given.total())
        ((background, _),) = self.wanted.most_common(1)
        wanted, given, equal = (x.total() - x[background] for x in (self.wanted, self.given, self.equal))
        return min(share, 2 * equal / (wanted + given)) if wanted else share

    def merged(self, other: Labels) -> Labels:
        return replace(
            self, wanted=self.wanted + other.wanted, given=self.given + other.given, equal=self.equal + other.equal
        )


def _counted(labels: Array) -> Counter[int]:
    return Counter(dict(zip(*(x.tolist() for x in np.unique(labels, return_counts=True)), strict=True)))


@dataclass(frozen=True)
class _Spread:
    """For each entry, over its `count` occurrences: eager's mean, squared deviations and peak, and squared errors."""

    count: int
    mean: Array
    deviation: Array
    peak: Array
    error: Array

    @classmethod
    def over(cls, axes: Sequence[int], want: Array, got: Array) -> _Spread:
        axes, count = tuple(axes), int(np.prod([want.shape[axis] for axis in axes]))
        mean = want.sum(axes, keepdims=True) / max(count, 1)
        squares = (np.square(x).sum(axes, keepdims=True) for x in (want - mean, got - want))
        return cls(count, mean, next(squares), np.abs(want).max(axes, keepdims=True, initial=0), next(squares))

    def merged(self, other: _Spread) -> _Spread:
        count, step = self.count + other.count, other.mean - self.mean
        weight = other.count / max(count, 1)
        deviation = self.deviation + other.deviation + np.square(step) * self.count * weight
        peak = np.maximum(self.peak, other.peak)
        return _Spread(count, self.mean + step * weight, deviation, peak, self.error + other.error)

    def with_errors_of(self, group: _Spread) -> _Spread:
        return replace(self, error=group.error * (self.count / max(group.count, 1)))

    def explained(self, negligible: float) -> float | None:
        """None where eager's values do not vary."""
        parts = (self._explained(part, negligible) for part in (slice(None), *self._smaller_kinds()))
        return min((found for found in parts if found is not None), default=None)

    def _explained(self, part: Any, negligible: float) -> float | None:
        deviation, error = float(self.deviation[part].sum()), float(self.error[part].sum())
        allowed = negligible**2 * self.count * float(np.square(self.peak[part]).sum())
        if (self.count - 1) * self.mean[part].size < _FEWEST_FREE or deviation <= allowed:
            return None
        return max(1 - max(error - allowed, 0) / self.count / (deviation / (self.count - 1)), 0.0)

    def _smaller_kinds(self) -> Iterator[tuple[Any, ...]]:
        """Along each axis, the slices whose errors would vanish in a sum with those of far larger ones."""
        for axis, length in enumerate(self.mean.shape):
            if length > 1 and (self.count - 1) * self.mean.size >= _FEWEST_IN_SLICE * length:
                sizes = np.sqrt(np.moveaxis(self.deviation, axis, 0).reshape(length, -1).sum(1))
                rising = np.argsort(sizes)
                rising = rising[sizes[rising] > 0]
                for end in np.flatnonzero(sizes[rising[1:]] >= _GAP * sizes[rising[:-1]]) + 1:
                    part = (*[slice(None)] * axis, rising[:end])
                    if end >= _LEAST_SHARE * length and self.peak[part].max() >= _LEAST_PEAK:
                        yield part


@dataclass(frozen=True)
class Explained(Measure):
    """R²: 1 for eager's values, and 0 for the best output that ignores the input, which is each entry's mean."""

    by_entry: _Spread
    by_channel: _Spread  # for where the samples are too few, or all alike
    negligible: float = _ROUNDING  # of the values' size; less is neither variation nor error

    @classmethod
    def of(cls, outputs: str, kind: str, want: Array, got: Array, varying: Sequence[int]) -> Explained:
        """The places along the `varying` axes count as further samples."""
        want, got = np.atleast_1d(want, got)
        fixed = [axis for axis, length in enumerate(want.shape) if length > 1 and axis not in varying]
        channels = min(fixed, key=lambda axis: want.shape[axis]) if len(fixed) + len(varying) > 1 and fixed else None
        others = [axis for axis in range(want.ndim) if axis != channels]
        return cls(outputs, kind, _Spread.over(varying, want, got), _Spread.over(others, want, got))

    @property
    def key(self) -> Hashable:
        return self.outputs, self.kind, self.by_entry.mean.shape, self.by_channel.mean.shape

    @property
    def value(self) -> float:
        found = (spread.explained(self.negligible) for spread in (self.by_entry, self.by_channel))
        return next((value for value in found if value is not None), 1.0)

    def value_among(self, total: Explained) -> float:
        """A group's samples may all be alike, so its errors are held against how all samples vary."""
        by_entry = total.by_entry.with_errors_of(self.by_entry)
        return replace(self, by_entry=by_entry, by_channel=total.by_channel.with_errors_of(self.by_channel)).value

    def merged(self, other: Explained) -> Explained:
        by_entry, by_channel = self.by_entry.merged(other.by_entry), self.by_channel.merged(other.by_channel)
        return replace(self, by_entry=by_entry, by_channel=by_channel)
