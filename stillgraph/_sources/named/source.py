"""A model by name as a source: its samples are photos, lines of text or recordings."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from stillgraph._base.errors import UsageError
from stillgraph._runtime import images
from stillgraph._sources import media, sample_files
from stillgraph._sources.named.model import NamedModel
from stillgraph._sources.samples import Prepared
from stillgraph._sources.source import Source
from stillgraph._sources.trees import Call

_FILES = {
    "photos": sample_files.PHOTOS,
    "text": sample_files.Kind({".txt"}, "a .txt file with one input a line"),
    "audio": sample_files.Kind({".wav"}, "a WAV file"),
}


class NamedSource(Source):
    """Files of arrays are its tensors as they stand, as for any other source."""

    def __init__(self, named: NamedModel, name: str) -> None:
        super().__init__(named.model)
        self.named, self.classes, self.sample_kind, self._name = named, named.classes, _FILES[named.takes], name

    def input_names(self, call: Call) -> list[str]:
        names = list(self.named.input_names)
        if len(call.tensors) != len(names):
            raise UsageError(f"{self._name} takes {', '.join(names)}; got {len(call.tensors)} tensors.")
        return names

    def samples_in(self, files: Sequence[Path], size: tuple[int, int] | None) -> Iterator[Path | Prepared]:
        """`size` is that of the file's images, or None for the library's choice."""
        for path in files:
            if sample_files.holds_arrays(path):
                yield path
            elif path.suffix.lower() not in self.sample_kind.suffixes:
                raise UsageError(f"{self._name} takes {self.named.takes}, and {path} is not {self.sample_kind}.")
            elif self.named.takes == "text":
                for number, line in media.read_lines(path):
                    yield Prepared(f"{path.name}:{number}", functools.partial(self.named.prepare, line))
            else:
                yield Prepared(path.name, functools.partial(self._prepared, path, size))

    def _prepared(self, path: Path, size: tuple[int, int] | None) -> Sequence[torch.Tensor]:
        if self.named.takes == "audio":
            return self.named.prepare(media.read_recording(path, self.named.sampling_rate))
        return self.named.prepare(Image.fromarray((images.read_photo(path) * 255).round().astype(np.uint8)), size)
