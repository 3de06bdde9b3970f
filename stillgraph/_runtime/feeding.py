"""Turns calls into a file's inputs: pads and counts them, adds noise and state, and stacks a batch. Needs no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Array, Manifest
from stillgraph._base.noise import fixed_noise

Types = dict[str, tuple[str, list[Any]]]  # by name, the dtype and the shape
Feed = Mapping[str, Array]


class Feeder:
    """All shapes here are those of one item: the model's on a batch of one."""

    def __init__(self, manifest: Manifest | None, types: Types, takes_int64: bool = True) -> None:
        self._largest_integer = np.iinfo(np.int64 if takes_int64 else np.int32).max
        self._manifest = manifest = manifest or Manifest([], [])
        self.padded = {name: (dtype, self._of_item(name, shape)) for name, (dtype, shape) in types.items()}
        self._counts = {given.name: given.counts for given in manifest.inputs if any(given.counts)}
        self.noise = {noise: self.padded[noise.name][1] for noise in manifest.noise if noise.name in types}
        self.capacities = {
            count: self.padded[name][1][axis]
            for name, counts in self._counts.items()
            for axis, count in enumerate(counts)
            if count
        }
        ours = {*(x.name for x in manifest.noise), *(x.input for x in manifest.state), manifest.reset, *self.capacities}
        self.inputs: Types = {name: self._varying(name) for name in types if name not in ours}

    def _of_item(self, name: str, shape: list[Any]) -> list[Any]:
        if not self._manifest.batch:
            return shape
        return shape[1:] if name in self._manifest.batch_added else [1, *shape[1:]]

    def _varying(self, name: str) -> tuple[str, list[Any]]:
        dtype, shape = self.padded[name]
        counts = self._counts.get(name, [None] * len(shape))
        return dtype, [count or size for count, size in zip(counts, shape, strict=True)]

    def sizes(self, feed: Feed) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, counts in self._counts.items():
            for count, size in zip(counts, feed[name].shape, strict=True):
                if count and found.setdefault(count, size) != size:
                    raise UsageError(f"The axis {count} has {found[count]} entries in one input, and {size} in {name}.")
        return found

    def continues(self, feed: Feed) -> bool:
        """Whether it has the state of an earlier call."""
        return any(pair.input in feed for pair in self._manifest.state)

    def fits(self, feed: Feed) -> bool:
        """State may come from a larger tier."""
        state = [(feed[x.input].shape, self.padded[x.input][1]) for x in self._manifest.state if x.input in feed]
        is_within = all(given <= room for shapes in state for given, room in zip(*shapes, strict=True))
        return is_within and all(size <= self.capacities[count] for count, size in self.sizes(feed).items())

    def require_room(self, feed: Feed) -> dict[str, int]:
        """Gives its sizes."""
        sizes = self.sizes(feed)
        for count, size in sizes.items():
            if size > self.capacities[count]:
                site = count.rstrip("_")
                raise UsageError(
                    f"The axis {site} has {size} entries, and the file's capacity is {self.capacities[count]}. "
                    f"Export with capacity={{{site!r}: {size}}} or more (--capacity {site}={size})."
                )
        return sizes

    def completed(self, feed: Feed, with_junk: bool = False) -> dict[str, Array]:
        """All inputs of the file, in its order. Noise that is not fed is verification's. No state is a reset."""
        given = {**feed, **{count: np.array([size], np.int64) for count, size in self.require_room(feed).items()}}
        for noise, shape in self.noise.items():
            drawn = given[noise.name] if noise.name in given else fixed_noise(noise.draw, noise.distribution, shape)
            given[noise.name] = np.asarray(drawn[tuple(map(slice, shape))])
        state = [pair.input for pair in self._manifest.state if pair.input in self.padded]
        if self._manifest.reset:
            given[self._manifest.reset] = np.array([not self.continues(feed)])
        given |= {
            name: self._filled(name, feed.get(name), with_junk and self._manifest.calls == "all") for name in state
        }
        given |= {name: self._filled(name, feed[name], with_junk) for name in self._counts}
        return {name: np.asarray(given[name], order="C") for name in self.padded if name in given}

    def _filled(self, name: str, real: Array | None, with_junk: bool) -> Array:
        dtype, shape = self.padded[name]
        if real is not None and list(real.shape) == shape:
            return real
        padded = np.full(shape, _junk(np.dtype(dtype), self._largest_integer) if with_junk else 0, dtype)
        if real is not None:
            padded[tuple(map(slice, real.shape))] = real
        return padded

    def whole_state(self, given: Feed, raw: Feed) -> dict[str, Array]:
        """Of a graph for later calls: what it keeps, and what it adds to, with the new entries written in place."""
        outputs, whole = {pair.input: pair.output or "" for pair in self._manifest.state}, {}
        for pair in self._manifest.state:
            if pair.axis is not None and pair.count and pair.output:
                held, new = (x.swapaxes(pair.axis, 0) for x in (given[pair.input], raw[pair.output]))
                room = held[given[pair.count].item() : raw[outputs[pair.count]].item()]
                room[: len(new)] = new[: len(room)]
            if pair.axis is not None or not pair.output:
                whole[pair.output or pair.input] = given[pair.input]
        return whole

    def stacked(self, items: Sequence[Feed]) -> dict[str, Array]:
        if not self._manifest.batch:
            (only,) = items
            return dict(only)
        added = self._manifest.batch_added
        if len(items) == 1:
            return {name: array[None] if name in added else array for name, array in items[0].items()}
        return {name: (np.stack if name in added else np.concatenate)([x[name] for x in items]) for name in items[0]}

    def item(self, raw: Feed, place: int) -> dict[str, Array]:
        if not self._manifest.batch:
            return dict(raw)
        added = self._manifest.batch_added
        return {name: x[place, ...] if name in added else x[place : place + 1] for name, x in raw.items()}


def _junk(dtype: np.dtype[Any], largest_integer: int) -> Any:
    return np.nan if dtype.kind == "f" else True if dtype.kind == "b" else min(np.iinfo(dtype).max, largest_integer)
