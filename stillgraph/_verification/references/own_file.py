"""A static file in onnxruntime on the CPU, as the reference for what a toolchain makes of it. Needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from stillgraph._base.manifest import Array
from stillgraph._onnx import shaking
from stillgraph._onnx.files import read_model
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.providers import Session
from stillgraph._sources.cases import FLOAT16_MARGINS, MARGINS, Case, Replay


class OwnFile:
    def __init__(self, path: Path, model: onnx.ModelProto | None = None) -> None:
        """A `model` takes the place of the file's."""
        self._model, self.session = model, Session(path, model=model)

    @functools.cached_property
    def _shaken(self) -> Session:
        model = shaking.shaken(self._model or read_model(self.session.path))
        del model.metadata_props[:]  # its manifest does not know the inputs that shake it
        return Session(self.session.path, model=model)

    def case(self, name: str, feed: Feed, is_made_up: bool = False) -> Case | None:
        """None where the file itself is not exact."""
        manifest, raw = self.session.manifest, self.session.run(feed)
        if manifest and not raw[manifest.exact]:
            return None
        case = Case(name, [feed[own] for own in self.session.inputs], list(self.session.inputs), is_made_up)
        pairs = zip(manifest.outputs, manifest.results(raw), strict=True) if manifest else ()
        present = [output for output, array in pairs if array is not None]
        case.outputs, case.places = self._results(raw), [output.place or "" for output in present]
        case.output_names = [output.name for output in present] if manifest else list(raw)
        case.tables = [0] * len(case.outputs)
        case.replays = functools.partial(self._replays, feed, MARGINS)
        case.float16_replays = functools.partial(self._replays, feed, FLOAT16_MARGINS)
        return case

    def _results(self, raw: Feed) -> list[Array]:
        manifest = self.session.manifest
        return [x for x in manifest.results(raw) if x is not None] if manifest else list(raw.values())

    def _replays(self, feed: Feed, margins: Sequence[float]) -> Iterator[Replay]:
        whole = self.session.feeder.stacked([self.session.feeder.completed(feed)])
        for seed, margin in enumerate(margins):
            for signed in (margin, -margin):
                settings = {shaking.MARGIN: np.array(signed, np.float32), shaking.SEED: np.array(seed, np.float32)}
                raw = self.session.feeder.item(self._shaken.run(whole | settings), 0)
                yield Replay(self._results(raw), margin, ["a comparison or a rank"])
