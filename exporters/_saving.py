"""Puts a model at its path in one step, also when its weights are in a file of their own."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from stillgraph._errors import UsageError
from stillgraph._onnx_files import read_model
from stillgraph._staging import publish, staging, writing
from stillgraph.exporters._onnx import model as onnx_model


@dataclass
class Staged:
    target: Path
    folder: Path
    _data_name: str | None = None

    def write(self, model: ir.Model, external_data: bool) -> Path:
        """Writes beside the target, under the same name."""
        if external_data or onnx_model.weight_bytes(model) > onnx_model.MAX_INLINE_BYTES:
            # The earlier file's weights must stay whole until that file is replaced.
            is_taken = (self.target.resolve().parent / f"{self.target.name}.data").exists()
            self._data_name = f"{self.target.name}{f'.{secrets.token_hex(4)}' * is_taken}.data"
        with writing(self.target):
            onnx_model.write(model, self.folder / self.target.name, self._data_name)
        return self.folder / self.target.name

    def publish(self) -> None:
        home, outdated = self.target.resolve().parent, _own_data_files(self.target)
        if self._data_name and (self.folder / self._data_name).exists():
            publish(self.folder / self._data_name, home / self._data_name)
        publish(self.folder / self.target.name, self.target)
        for name in outdated - {self._data_name}:
            (home / name).unlink(missing_ok=True)


def _own_data_files(path: Path) -> set[str]:
    """The weight files of the model at `path` that are named after it, and so serve no other."""
    if not any(other.name.startswith(f"{path.name}.") for other in path.resolve().parent.iterdir()):
        return set()
    try:
        tensors = read_model(path).graph.initializer
    except UsageError:
        return set()
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {name for name in names if name.startswith(f"{path.name}.") and name.endswith(".data") and "/" not in name}


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Staged]:
    with staging(target) as folder:
        yield Staged(target, folder)
