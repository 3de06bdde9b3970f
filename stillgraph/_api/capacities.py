"""Checks the options that say how much a file holds, and what varies between its calls."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.options import Options, is_positive
from stillgraph._sources.samples import takes_image_list
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call, describe, unique_names
from stillgraph._sources.variation import Variation
from stillgraph.rewrites.padding.padder import MAX_TENSOR_BYTES
from stillgraph.rewrites.planning.limits import EVERY_SITE

_OWN_SITES = re.compile(r"(nms|mask|size|turns|state|check|range|branch)\d*(.kept|.rounds)?|stream|runtime.*")


def capacities_and_tiers(capacity: Any) -> tuple[dict[str, int], list[dict[str, int]]]:
    """The largest capacity of each site, and where each smaller tier differs from that."""
    by_site = {} if capacity is None else dict(capacity) if isinstance(capacity, Mapping) else {EVERY_SITE: capacity}
    steps = {site: list(value) if isinstance(value, (tuple, list)) else [value] for site, value in by_site.items()}
    for site, values in steps.items():
        if not values or not all(map(is_positive, values)):
            raise UsageError(f"A capacity is a whole number above 0, or several for tiers; got {by_site[site]!r}.")
        if values != sorted(values):
            raise UsageError(f"Tiers go from the smallest to the largest; got {by_site[site]!r}.")
    tiered = {site: list(map(int, values)) for site, values in steps.items() if len(values) > 1}
    if len(set(map(len, tiered.values()))) > 1:
        raise UsageError(f"Each site has one capacity, or one for every tier; got {tiered}.")
    rows = dict.fromkeys(zip(*tiered.values(), strict=True))
    tiers = [dict(zip(tiered, row, strict=True)) for row in rows]
    return {site: int(values[-1]) for site, values in steps.items()}, tiers[:-1]


def input_names_in_file(own: Sequence[str], given: Sequence[str]) -> list[str]:
    return [*given, *unique_names(own, given)[len(given) :]][: len(own)]


def variation_for(
    source: Source, example: Call, names: Sequence[str], capacity: Mapping[str, int], options: Options
) -> Variation:
    dynamic_axes, dynamic_batch = options.dynamic_axes, options.dynamic_batch
    if not isinstance(dynamic_axes or {}, Mapping):
        raise UsageError(
            f'dynamic_axes names inputs and their axes, as {{"ids": {{1: "tokens"}}}}; got {dynamic_axes!r}.'
        )
    if dynamic_batch and takes_image_list(source.model) and example.tensors[0].dim() == 3:
        raise UsageError("With dynamic_batch, pass the images as one tensor [N, 3, H, W], and not as a list.")
    axes, capacities = {}, dict[str, int]()
    shared = source.without_batch_axis(example) if dynamic_batch else frozenset()
    shared = shared if len(shared) < len(example.tensors) else frozenset()
    for name, declared in (dynamic_axes or {}).items():
        if name not in names:
            raise UsageError(f"dynamic_axes names {name!r}, and the inputs are {', '.join(names)}.")
        place = names.index(name)
        named = named_axes(name, example.tensors[place], declared)
        axes[place] = {axis: own for axis, own in named.items() if axis or not dynamic_batch or place in shared}
        capacities |= {own: _capacity_of(own, name, axis, capacity) for axis, own in axes[place].items()}
    for place, own in axes.items():
        _require_room(names[place], example.tensors[place], {axis: capacities[site] for axis, site in own.items()})
    return Variation(axes, capacities, bool(dynamic_batch), bool(options.stateful), shared=shared)


def _require_room(name: str, tensor: torch.Tensor, capacities: Mapping[int, int]) -> None:
    """Before the samples are padded to that shape."""
    shape = [capacities.get(axis, size) for axis, size in enumerate(tensor.shape)]
    if (needed := math.prod(max(size, 1) for size in shape) * tensor.itemsize) > MAX_TENSOR_BYTES:
        raise UsageError(
            f"At its capacities the input {name} has the shape {shape} and takes {needed / 2**30:,.1f} GiB. "
            f"The limit for one tensor is {MAX_TENSOR_BYTES >> 30} GiB, so lower the capacity."
        )


def named_axes(name: str, tensor: torch.Tensor, declared: Any) -> dict[int, str]:
    """As for torch, the axes may come without names."""
    listed: list[Any] = list(declared) if isinstance(declared, (Mapping, list, tuple)) else [None]
    if not all(isinstance(axis, int) and -tensor.dim() <= axis < tensor.dim() for axis in listed):
        raise UsageError(f"The input {name} is {describe(tensor)}, so it has no axes {declared!r}.")
    given = declared if isinstance(declared, Mapping) else {}
    return {axis % tensor.dim(): given.get(axis, f"{name}_{axis % tensor.dim()}") for axis in listed}


def _capacity_of(own: Any, name: str, axis: int, capacity: Mapping[str, int]) -> int:
    if not isinstance(own, str) or not own.strip() or own == EVERY_SITE or _OWN_SITES.fullmatch(own):
        raise UsageError(f"Axis {axis} of {name} cannot be named {own!r}, as sites of the model are. Choose another.")
    if found := capacity.get(own) or capacity.get(EVERY_SITE):
        return found
    other = " If it is a batch that all inputs share, pass dynamic_batch=True in its place." if axis == 0 else ""
    raise UsageError(
        f"Axis {axis} of the input {name} varies, so it needs its largest size. "
        f"Add capacity={{{own!r}: N}}, or --capacity {own}=N.{other}"
    )
