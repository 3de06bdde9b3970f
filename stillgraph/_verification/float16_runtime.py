"""Checks the decisions of a runtime that computes in float16, apart from its network."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx

from stillgraph._base.manifest import KEY, HandedOver
from stillgraph._onnx.common_work import start_at
from stillgraph._onnx.files import fix_batch, fixed_shape, metadata_of, read_model
from stillgraph._onnx.parts import pieces_of
from stillgraph._runtime.feeding import Feed
from stillgraph._runtime.manifest_fit import manifest_of
from stillgraph._runtime.providers import Session
from stillgraph._verification.compare.comparison import Comparison, compare
from stillgraph._verification.compare.tolerance import FLOAT16_RUNTIME
from stillgraph._verification.references.own_file import OwnFile


class Decisions:
    """The file from its network's values on, in the runtime and on the CPU. Both get the same float16 values.

    A second stage's layers stay in it: their rows follow the order of the proposals, which rounding may change.
    """

    def __init__(self, path: Path, provider: str) -> None:
        self._path, self._provider, self._model = path, provider, read_model(path, weights=True)
        fix_batch(self._model, 1)
        on_device = [piece for piece in pieces_of(self._model) if piece.runs_on == "device"]
        made = [x for piece in on_device[:1] for x in piece.model.graph.output]
        self._values = [
            HandedOver(x.name, x.name, x.type.tensor_type.elem_type, [*(fixed_shape(x) or ())]) for x in made
        ]
        self._folder = tempfile.TemporaryDirectory(prefix="stillgraph-")

    @property
    def has_network(self) -> bool:
        return bool(self._values)

    @functools.cached_property
    def _sessions(self) -> tuple[Session, OwnFile, Session]:
        """The whole file on the CPU, and its decisions there and in the runtime."""
        model, manifest = self._model, manifest_of(self._model, self._path)
        assert manifest
        names = [value.name for value in self._values]
        for node in model.graph.node:  # a result may be one of those values
            node.input[:] = [f"{name}/given" if name in names else name for name in node.input]
        given = [dataclasses.replace(value, name=f"{value.name}/given") for value in self._values]
        results = [x.name for x in model.graph.output if x.name in names]
        for node in model.graph.node:
            node.output[:] = [f"{name}/given" if name in names else name for name in node.output]
        model.graph.node.extend(onnx.helper.make_node("Identity", [f"{name}/given"], [name]) for name in results)
        start_at(model, given)
        read = {name for node in model.graph.node for name in node.input}
        for unread in [value for value in model.graph.input if value.name not in read]:
            model.graph.input.remove(unread)
        plain = dataclasses.replace(manifest, inputs=[], noise=[], state=[], reset=None, precision=None, parts=[])
        plain = dataclasses.replace(plain, tiers=[], cuts=None, later_graphs=[], decides_in_16_bits=True)
        onnx.helper.set_model_props(model, {**metadata_of(model), KEY: plain.to_json()})
        onnx.save(model, path := Path(self._folder.name, "decisions.onnx"))
        return Session(self._path, inner=names), OwnFile(path), Session(path, self._provider)

    def compared(self, name: str, feed: Feed) -> Comparison:
        whole, reference, runtime = self._sessions
        assert runtime.manifest
        values = whole.feeder.completed(feed) | {f"{own}/given": x for own, x in whole.run(feed).items()}
        rounded = {own: _in_float16(values[own]) for own in runtime.inputs}
        case, raw = reference.case(name, rounded), runtime.run(rounded)
        if case is None or not raw[runtime.manifest.exact]:
            return Comparison("unknown", ["on its network's values in float16, exact is false"])
        got = [array for array in runtime.manifest.results(raw) if array is not None]
        return compare(dataclasses.replace(case, replays=case.float16_replays or list), got, FLOAT16_RUNTIME)


def _in_float16(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(array.dtype) if array.dtype.kind == "f" else array
