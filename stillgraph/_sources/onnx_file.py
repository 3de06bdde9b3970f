"""An ONNX file in the place of a model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array
from stillgraph._onnx.files import PathLike, files_of
from stillgraph._runtime.source_file import SourceFile
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call

_LAST_BITS = 2.0**-22  # times a share from -1 to 1, so about one bit
_LAST_BITS_OF_HALVES = 2.0**-10
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")


class OnnxFile(Source):
    """Anyone's ONNX file. The reference is that file in onnxruntime on the CPU."""

    is_torch = False
    takes_empty_inputs = False  # some of onnxruntime's kernels end the process on one

    def __init__(self, path: PathLike) -> None:
        super().__init__(self._run)
        self.file = file = SourceFile(path)
        self.name, self.files, self.metadata = file.path.name, files_of(path), file.metadata
        self.opset, self.classes, self.quantises = file.least_opset, file.classes, file.quantises
        self._names = list(file.inputs)

    @staticmethod
    def accepts(given: Any) -> bool:
        return isinstance(given, (str, os.PathLike)) and Path(given).suffix.lower() not in _CHECKPOINTS

    def input_names(self, call: Call) -> list[str]:
        return self._names

    def call_of(self, args: Any, kwargs: Mapping[str, Any] | None) -> Call:
        """Arrays or tensors, by position or by name."""
        named = {**(args if isinstance(args, dict) else {}), **(kwargs or {})}
        listed = [] if isinstance(args, dict) else list(args) if isinstance(args, (tuple, list)) else [args]
        given = dict(zip(self._names, listed, strict=False)) | named
        if len(listed) + len(named) != len(self._names) or set(given) != set(self._names):
            got = ", ".join([f"{len(listed)} by position", *named])
            raise UsageError(f"{self.file.path.name} takes the inputs {', '.join(self._names)}; it got {got}.")
        values = (given[name] for name in self._names)
        return Call.of(tuple(x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in values))

    def require_fit(self, example: Call) -> None:
        for (name, (dtype, shape)), x in zip(self.file.inputs.items(), example.tensors, strict=True):
            pairs = zip(shape or (), x.shape, strict=False)
            fits = shape is None or (len(shape) == x.dim() and all(a == b for a, b in pairs if isinstance(a, int)))
            if not fits or x.dtype != getattr(torch, dtype):
                given = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                raise UsageError(f"The input {name} of {self.file.path.name} is {dtype}{shape or ''}, but got {given}.")

    def without_batch_axis(self, example: Call) -> frozenset[int]:
        """Also those whose first axis is fixed, beside one whose first axis is open."""
        shapes = [shape for _, shape in self.file.inputs.values()]
        fixed = {place for place, shape in enumerate(shapes) if shape and isinstance(shape[0], int)}
        scalars = super().without_batch_axis(example)
        if len(scalars | fixed) == len(shapes):
            return scalars
        items = {len(x) for place, x in enumerate(example.tensors) if place not in scalars | fixed}
        for place in fixed:
            sizes = zip(shapes[place] or (), example.tensors[place].shape, strict=False)
            if any(not isinstance(declared, int) and size in items for declared, size in sizes):
                raise UsageError(
                    f"The input {self._names[place]} may have the batch on a later axis, and dynamic_batch takes the "
                    "first. Name the batch's axis of each input in dynamic_axes instead, with a capacity. If it has "
                    "none, give an example in which its open sizes differ from the batch's."
                )
        return scalars | fixed

    def results_near(self, call: Call, margin: float, seed: int) -> Iterator[Any]:
        for signed in (margin, -margin):
            with contextlib.suppress(RuntimeError):
                yield self._result(partial(self.file.run, margin=signed, seed=seed), *call.tensors)

    def results_in_integer_kernels(self, call: Call) -> Iterator[Any]:
        if self.quantises:
            with contextlib.suppress(RuntimeError):
                yield self._result(self.file.run_fused, *call.tensors)

    def result_rounded_otherwise(self, call: Call, seed: int) -> Any:
        return self._result(partial(self.file.run, margin=_LAST_BITS, seed=seed, moved="sums"), *call.tensors)

    def results_with_other_halves(self, call: Call) -> Iterator[Any]:
        if self.file.has_halves:
            with contextlib.suppress(RuntimeError):
                yield self._result(partial(self.file.run, margin=_LAST_BITS_OF_HALVES, moved="halves"), *call.tensors)

    def _run(self, *tensors: torch.Tensor) -> dict[str, Any]:
        return self._result(self.file.run, *tensors)

    def _result(self, run: Callable[[Mapping[str, Array]], dict[str, Any]], *tensors: torch.Tensor) -> dict[str, Any]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(self._names, tensors, strict=True)}
        try:
            raw = run(feed)
        except Exception as error:  # onnxruntime's errors have no common base
            raise RuntimeError(first_line(error)) from error
        return {name: _as_tensors(name, value) for name, value in raw.items()}


def _as_tensors(name: str, value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [_as_tensors(name, item) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise UsageError(f"The output {name} is no tensor of numbers, and a static file has only those.")
    return torch.from_numpy(value)
