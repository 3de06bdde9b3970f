"""The kinds of source, and the choice among them."""

from __future__ import annotations

import os
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._sources.onnx_file import OnnxFile
from stillgraph._sources.source import Source


class TorchModel(Source):
    """A module or a function, without the wrappers of training."""

    def __init__(self, model: Any) -> None:
        parallel = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
        while isinstance(model, parallel) or hasattr(model, "_orig_mod"):
            model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
        super().__init__(model)

    @staticmethod
    def accepts(given: Any) -> bool:
        return callable(given) and not isinstance(given, type)


KINDS: list[type[Source]] = [TorchModel, OnnxFile]  # the first that accepts it


def source_for(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if kind := next((kind for kind in KINDS if kind.accepts(given)), None):
        return kind(given)
    if isinstance(given, (str, os.PathLike)):
        raise UsageError(f"{given} is a checkpoint. Load it into its model, and pass that: a module or a function.")
    raise UsageError(f"The model must be a module, a function or the path of an ONNX file; got {type(given).__name__}.")
