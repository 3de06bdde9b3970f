"""Inputs like a sample, on which a file must not be flagged if it is to serve. They need no reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stillgraph._base.manifest import Array, Limit, Manifest
from stillgraph._base.refusals import LimitKind

_CHANGE = 0.05


@dataclass(frozen=True)
class Neighbour:
    change: str
    feed: dict[str, Array]
    is_blank: bool = False

    def is_turned_away(self, manifest: Manifest, demands: Mapping[str, int]) -> bool:
        """On a blank input all scores tie, so it may fill any list. Real ones do not."""
        kinds = {limit.kind for limit in manifest.limits if demands[limit.site] > limit.capacity}
        if self.is_blank:
            return kinds in ({LimitKind.BRANCH}, {LimitKind.ROUNDS})
        return any(kind.has_capacity or kind == LimitKind.BRANCH for kind in kinds)


def may_turn_away(limit: Limit) -> bool:
    is_guessed = limit.is_capacity and limit.origin != "proven" and limit.kind not in (LimitKind.AXIS, LimitKind.STATE)
    return is_guessed or limit.kind == LimitKind.BRANCH


def neighbours(feed: Mapping[str, Array], manifest: Manifest) -> Iterator[Neighbour]:
    """Floats and pixels change a little. Other integers may be indices, so they only change places."""
    values = {name: x for name, x in feed.items() if x.dtype.kind == "f" or (x.dtype == np.uint8 and x.ndim > 2)}
    generator = np.random.default_rng(0)
    if values:
        for change, factor in (("lower", 1 - _CHANGE), ("higher", 1 + _CHANGE)):
            yield Neighbour(f"{_CHANGE:.0%} {change}", {**feed, **{n: _scaled(x, factor) for n, x in values.items()}})
        noisy = {name: _scaled(x, generator.normal(1, _CHANGE, x.shape)) for name, x in values.items()}
        yield Neighbour(f"with {_CHANGE:.0%} of noise", {**feed, **noisy})
        yield Neighbour("blank", {**feed, **{name: np.zeros_like(x) for name, x in values.items()}}, is_blank=True)
    else:
        yield Neighbour("rotated by one", {name: np.roll(x, 1, -1) if x.ndim else x for name, x in feed.items()})
    if cuts := {given.name: given.counts for given in manifest.inputs if any(given.counts)}:
        yield Neighbour("one entry shorter", {**feed, **{n: _shorter(feed[n], counts) for n, counts in cuts.items()}})


def _scaled(x: Array, factor: float | Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((x * factor).round().clip(0, 255) if x.dtype == np.uint8 else x * factor, x.dtype)


def _shorter(x: Array, counts: list[str | None]) -> Array:
    return x[tuple(slice(max(size - 1, 1) if count else None) for count, size in zip(counts, x.shape, strict=True))]
