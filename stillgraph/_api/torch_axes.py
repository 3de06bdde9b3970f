"""Reads `dynamic_axes` and `dynamic_shapes`, as `torch.onnx.export` takes them, into the options of `export`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from stillgraph._api.capacities import input_names_in_file, named_axes
from stillgraph._api.torch_call import TorchCall
from stillgraph._base.errors import UsageError
from stillgraph.rewrites.planning.limits import EVERY_SITE

_UNNAMED_BATCH = "batch"


class DeclaredAxes:
    def __init__(self, call: TorchCall) -> None:
        tensors = call.example.tensors
        self._names = input_names_in_file(call.example.names(call.model), call.input_names)
        self._largest: dict[str, int] = {}
        self._axes = [
            named_axes(name, tensor, call.dynamic_axes.get(name) or ())
            for name, tensor in zip(self._names, tensors, strict=True)
        ]
        for name, axes in zip(self._names, self._axes, strict=True):
            axes |= {0: _UNNAMED_BATCH} if 0 in axes and not isinstance(call.dynamic_axes[name], Mapping) else {}
        for place, shape in enumerate(call.shapes):
            dims = shape if isinstance(shape, Mapping) else dict(enumerate(shape or ()))
            for axis, dim in zip(
                named_axes(self._names[place], tensors[place], list(dims)), dims.values(), strict=False
            ):
                if not isinstance(dim, (int, type(None))) and dim != torch.export.Dim.STATIC:
                    self._add(place, axis, dim)
        if call.program:
            self._read_program(call.program)

    def _add(self, place: int, axis: int, dim: Any) -> None:
        unnamed = f"{self._names[place]}_{axis}" if axis else _UNNAMED_BATCH
        own = dim if isinstance(dim, str) else re.sub(r"\W+", "_", getattr(dim, "__name__", unnamed))
        self._axes[place][axis] = own
        if isinstance(largest := getattr(dim, "max", None), int):
            self._largest[own] = largest

    def _read_program(self, program: torch.export.ExportedProgram) -> None:
        """Its symbols tell which axes vary. They have lost their names, which `dynamic_shapes` may give again."""
        inputs = (
            x for x in program.graph.nodes if x.op == "placeholder" and x.name in program.graph_signature.user_inputs
        )
        tensors = [x.meta["val"] for x in inputs if isinstance(x.meta.get("val"), torch.Tensor)]
        declared, self._axes, names = self._axes, [{} for _ in self._axes], dict[Any, str]()
        for place, tensor in enumerate(tensors):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and not (symbol := size.node.expr).is_number:
                    is_first = axis == 0 and _UNNAMED_BATCH not in names.values()
                    unnamed = _UNNAMED_BATCH if is_first else f"{self._names[place]}_{axis}"
                    own = self._axes[place][axis] = names.setdefault(symbol, declared[place].get(axis, unnamed))
                    if (bounds := program.range_constraints.get(symbol)) and bounds.upper.is_Integer:
                        self._largest[own] = int(bounds.upper)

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
