"""An ONNX file in the place of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._base.errors import UsageError, first_line
from stillgraph._runtime.onnx_files import PathLike
from stillgraph._runtime.source_file import SourceFile


class Original:
    """Calling it runs the file in onnxruntime on the CPU, which is the reference."""

    def __init__(self, path: PathLike) -> None:
        self.file = SourceFile(path)
        self.input_names = list(self.file.inputs)

    def arguments(self, args: Any, kwargs: Any = None) -> tuple[torch.Tensor, ...]:
        """Tensors in the file's order, from arrays or tensors that are given by position or by name."""
        named = {**(args if isinstance(args, dict) else {}), **(kwargs or {})}
        listed = [] if isinstance(args, dict) else list(args) if isinstance(args, (tuple, list)) else [args]
        given = dict(zip(self.input_names, listed, strict=False)) | named
        if len(listed) + len(named) != len(self.input_names) or set(given) != set(self.input_names):
            got = ", ".join([f"{len(listed)} by position", *named])
            raise UsageError(f"{self.file.path.name} takes the inputs {', '.join(self.input_names)}; it got {got}.")
        return tuple(
            x if isinstance(x := given[name], torch.Tensor) else torch.from_numpy(np.array(x))
            for name in self.input_names
        )

    def require_fit(self, tensors: Sequence[torch.Tensor]) -> None:
        for (name, (dtype, shape)), x in zip(self.file.inputs.items(), tensors, strict=True):
            pairs = zip(shape or (), x.shape, strict=False)
            fits = shape is None or (len(shape) == x.dim() and all(a == b for a, b in pairs if isinstance(a, int)))
            if not fits or x.dtype != getattr(torch, dtype):
                given = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                raise UsageError(f"The input {name} of {self.file.path.name} is {dtype}{shape or ''}, but got {given}.")

    def __call__(self, *tensors: torch.Tensor, margin: float = 0.0, seed: int = 0) -> dict[str, Any]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(self.input_names, tensors, strict=True)}
        try:
            raw = self.file.run(feed, margin, seed)
        except Exception as error:  # onnxruntime's errors have no common base
            raise RuntimeError(first_line(error)) from error
        return {name: _as_tensors(name, value) for name, value in raw.items()}


def _as_tensors(name: str, value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [_as_tensors(name, item) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise UsageError(f"The output {name} is no tensor of numbers, and a static file has only those.")
    return torch.from_numpy(value)
