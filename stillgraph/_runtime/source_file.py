"""Anyone's ONNX file as the source of an export, and as its reference. Needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from stillgraph._base.errors import RefusalError, UsageError, first_line
from stillgraph._base.manifest import KEY, Array
from stillgraph._base.noise import fixed_noise
from stillgraph._onnx import shaking
from stillgraph._onnx.declared import declared_type
from stillgraph._onnx.draws import lift_draws
from stillgraph._onnx.external_data import checked_data_files
from stillgraph._onnx.files import PathLike, all_nodes, metadata_of, read_model, subgraphs
from stillgraph._runtime.providers import Session

MOST_LEVELS = 16
_STANDARD = ("", "ai.onnx")


class SourceFile:
    def __init__(self, path: PathLike) -> None:
        self.path, model = Path(path), read_model(path)
        self.metadata = metadata_of(model)
        if KEY in self.metadata:
            raise UsageError(
                f"stillgraph wrote {path}, so it is static already. Start from the model that it came from."
            )
        self._data_files = checked_data_files(model, self.path)
        self._model = _readable(model, self.path)
        self.noise = lift_draws(self._model)
        self.opset = _opset_of(self._model)
        self._session = Session(self.path, model=self._model if self.noise else None)
        drawn = {draw.name for draw in self.noise}
        given = {value.name: value for value in self._model.graph.input if value.name not in drawn}
        self.inputs = {name: declared_type(given[name]) for name in self._session.inputs if name in given}
        self.output_names = self._session.output_names[: len(self._session.output_names) - len(drawn)]
        for name, (dtype, _) in self.inputs.items():
            if not hasattr(np, dtype) or np.dtype(dtype).kind not in "biuf":
                raise RefusalError(
                    f"The input {name} of {path} is of the type {dtype}. Only tensors of numbers can be inputs."
                )

    def graph_with_weights(self) -> ir.Model:
        """Those in other files are read when they are asked for."""
        model: ir.Model = ir.from_proto(self._model)
        stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        stored += [x.value for node in model.graph.all_nodes() for x in node.attributes.values()]
        for tensor in stored:
            if isinstance(tensor, ir.ExternalTensor):
                file = self._data_files[str(tensor.location)]
                tensor.base_dir = file.parent if file.name == str(tensor.location) else self.path.resolve().parent
        for _ in self.noise:
            model.graph.outputs.pop()
        model.graph.sort()
        return model

    @functools.cached_property
    def _shaken(self) -> Session:
        return Session(self.path, model=shaking.shaken(self._model))

    def run(self, feed: Mapping[str, Array], margin: float = 0.0, seed: int = 0) -> dict[str, Any]:
        """With a `margin`, the decisions within it of their threshold are made at random."""
        if not margin or self.opset < shaking.FIRST_OPSET:
            return self._run(self._session, feed)
        settings = {shaking.MARGIN: np.array(margin, np.float32), shaking.SEED: np.array(seed, np.float32)}
        return self._run(self._shaken, {**feed, **settings})

    def _run(self, session: Session, feed: Mapping[str, Array]) -> dict[str, Any]:
        """A draw's shape may rest on the earlier draws, so each takes a run to learn it."""
        given = {**feed, **{draw.name: np.zeros((), np.float32) for draw in self.noise}}
        raw = session.run(given)
        for draw in self.noise:
            given[draw.name] = fixed_noise(draw.draw, draw.distribution, raw[f"{draw.name}_shape"].tolist())
            raw = session.run(given)
        return {name: raw[name] for name in self.output_names}

    def inner_tensors(self, feed: Mapping[str, Array], names: list[str]) -> dict[str, Any]:
        return Session(self.path, inner=names, optimise=False).run(feed)


def _opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)


def _levels(graph: onnx.GraphProto) -> int:
    return max((1 + _levels(inner) for node in graph.node for inner in subgraphs(node)), default=0)


def _dense(sparse: onnx.SparseTensorProto, path: Path) -> onnx.TensorProto:
    """Its indices are flat places, or a row of coordinates for each value."""
    name = sparse.values.name
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise RefusalError(f"The sparse initializer {name} of {path} lies in another file. Store it as a dense one.")
    try:
        values, places = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise UsageError(f"The sparse initializer {name} of {path} is damaged ({first_line(error)}).") from error
    return onnx.numpy_helper.from_array(dense, name)


def _readable(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """With its local functions and its sparse initializers written out."""
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise RefusalError(f"The local functions of {path} cannot be written out ({first_line(error)}).") from error
    if _levels(model.graph) > MOST_LEVELS:
        raise RefusalError(f"{path} has subgraphs more than {MOST_LEVELS} levels deep, which is more than is read.")
    for graph in (model.graph, *(inner for node in all_nodes(model.graph) for inner in subgraphs(node))):
        graph.initializer.extend(_dense(stored, path) for stored in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for node in all_nodes(model.graph):
        if node.domain not in _STANDARD:
            raise RefusalError(
                f"{path} has the operator {node.op_type} of the domain {node.domain}, in the node "
                f"{node.name or node.output[0]}. Start from a file with standard operators: one that no runtime has "
                "optimised, or an export without that operator."
            )
    return model
