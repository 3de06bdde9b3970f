"""Reads `dynamic_axes` and `dynamic_shapes`, as `torch.onnx.export` takes them, into the options of `export`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stillgraph._api.capacities import input_names_in_file, named_axes
from stillgraph._base.errors import UsageError
from stillgraph._torch.samples import Model
from stillgraph._torch.trees import Call, named_tensors
from stillgraph.rewrites.planning.limits import EVERY_SITE

_UNNAMED_BATCH = "batch"


class DeclaredAxes:
    def __init__(self, model: Model, example: Call, given: Mapping[str, Any]) -> None:
        self._names = input_names_in_file(model, example, given["input_names"] or ())
        self._largest: dict[str, int] = {}
        by_name = given.get("dynamic_axes") or {}
        self._axes = [
            named_axes(name, tensor, by_name.get(name, ()))
            for name, tensor in zip(self._names, example.tensors, strict=True)
        ]
        for name, axes in zip(self._names, self._axes, strict=True):
            axes |= {0: _UNNAMED_BATCH} if 0 in axes and not isinstance(by_name[name], Mapping) else {}
        for place, spec in enumerate(_shape_specs(model, example, given.get("dynamic_shapes"))):
            for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
                if not isinstance(dim, (int, type(None))) and dim != torch.export.Dim.STATIC:
                    self._add(place, axis % example.tensors[place].dim(), dim)

    def _add(self, place: int, axis: int, dim: Any) -> None:
        unnamed = f"{self._names[place]}_{axis}" if axis else _UNNAMED_BATCH
        own = dim if isinstance(dim, str) else re.sub(r"\W+", "_", getattr(dim, "__name__", unnamed))
        self._axes[place][axis] = own
        if isinstance(largest := getattr(dim, "max", None), int):
            self._largest[own] = largest

    @property
    def with_first_axis(self) -> set[int]:
        return {place for place, axes in enumerate(self._axes) if 0 in axes}

    def options(self, own: Mapping[str, Any], has_batch_sizes: bool) -> dict[str, Any]:
        """`own` are those of `static_export`, which go first."""
        capacity = own.get("capacity")
        capacity = (
            dict(capacity) if isinstance(capacity, Mapping) else {} if capacity is None else {EVERY_SITE: capacity}
        )
        first = {axes.get(0) for axes in self._axes}
        later = {name for axes in self._axes for axis, name in axes.items() if axis}
        is_batch = len(first) == 1 and first.isdisjoint({None, *later, *capacity}) and not has_batch_sizes
        is_batch = own.get("dynamic_batch", is_batch)
        varying = {
            name: {axis: named for axis, named in axes.items() if axis or not (is_batch or has_batch_sizes)}
            for name, axes in zip(self._names, self._axes, strict=True)
        }
        varying = {name: axes for name, axes in varying.items() if axes}
        used = {named for axes in varying.values() for named in axes.values()}
        capacity = {named: size for named, size in self._largest.items() if named in used} | capacity
        _require_capacities(varying, capacity)
        dynamic_axes = varying | dict(own.get("dynamic_axes") or {})
        return {"dynamic_axes": dynamic_axes, "dynamic_batch": is_batch, "capacity": capacity}


def _require_capacities(varying: Mapping[str, Mapping[int, str]], capacity: Mapping[str, Any]) -> None:
    missing = {own: (name, axis) for name, axes in varying.items() for axis, own in axes.items() if own not in capacity}
    if missing and EVERY_SITE not in capacity:
        name, axis = next(iter(missing.values()))
        line = f"static_export(capacity={{{', '.join(f'{own!r}: N' for own in missing)}}})"
        other = (
            " A batch is free if it is the first axis of every input, under one name. "
            "Or pass static_export(batch_sizes=(1, 4)), for one file each."
        )
        raise UsageError(
            f"The input {name} is declared dynamic on the axes {list(varying[name])}, and a static graph needs "
            f"their largest sizes. Write {line}, or give each Dim a max.{other if axis == 0 else ''}"
        )


def _shape_specs(model: Model, example: Call, specs: Any) -> list[Any]:
    """`dynamic_shapes` as one entry for each tensor."""
    if not specs:
        return []
    args, kwargs = example.with_tensors(example.tensors)
    if isinstance(specs, Mapping):
        parameters = list(inspect.signature(getattr(model, "forward", model)).parameters)
        specs = [specs.get(name) for name in (*parameters[: len(args)], *kwargs)]
    return _flattened([*args, *kwargs.values()], specs)


def _flattened(value: Any, spec: Any) -> list[Any]:
    if isinstance(value, torch.Tensor) or spec is None:
        return [spec for _ in named_tensors(value)]
    pairs: Sequence[tuple[Any, Any]] = (
        [(part, spec.get(key)) for key, part in value.items()]
        if isinstance(value, Mapping)
        else list(zip(value, spec, strict=False))
    )
    return [entry for part, own in pairs for entry in _flattened(part, own)]
