"""Anyone's ONNX file as the source of an export, and as its reference. Needs no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from stillgraph._base.errors import RefusalError, UsageError, first_line
from stillgraph._base.manifest import KEY, Array, Noise
from stillgraph._base.options import OPSET_WITH_4_AND_16_BITS
from stillgraph._onnx import shaking
from stillgraph._onnx.declared import Declared, declared_type
from stillgraph._onnx.domains import ONNXRUNTIME, STANDARD, opset_of, require_known_operators
from stillgraph._onnx.draws import Supply, is_random, lift_draws, number_draws, require_liftable
from stillgraph._onnx.external_data import checked_data_files
from stillgraph._onnx.files import PathLike, all_nodes, metadata_of, read_model, subgraphs
from stillgraph._onnx.labels import lift_labels
from stillgraph._runtime.providers import Session, Tuning

MOST_LEVELS = 16
_SETTLED = {("MatMulNBits", "accuracy_level"): 0, ("TopK", "sorted"): 1}


class SourceFile:
    def __init__(self, path: PathLike) -> None:
        self.path, model = Path(path), read_model(path)
        self.metadata = metadata_of(model)
        if KEY in self.metadata:
            raise UsageError(
                f"stillgraph wrote {path}, so it is static already. Start from the model that it came from."
            )
        self._data_files = checked_data_files(model, self.path)
        self._model = model = _written_out(model, self.path)
        self.classes = lift_labels(model)
        require_known_operators(model, self.path)
        require_liftable(model)
        number_draws(model)
        self.inputs = _inputs_of(model, self.path)
        self.output_names = [value.name for value in self._model.graph.output]
        self.opset, self.quantises = opset_of(self._model), shaking.quantises(self._model)
        self.has_halves = shaking.has_halves(self._model)
        self._reference, self.noise = _as_reference(self._model)
        self._session, self._shaken = self._opened(self._reference), dict[str, Session]()

    def _opened(self, model: onnx.ModelProto, inner: Sequence[str] = ()) -> Session:
        return Session(self.path, model=model, inner=inner, tuning=Tuning.as_written(optimise=not inner))

    @property
    def least_opset(self) -> int:
        """In which all that it holds can be written."""
        has_new_types = any(
            node.domain == ONNXRUNTIME and node.op_type in ("MatMulNBits", "QuantizeLinear", "DequantizeLinear")
            for node in all_nodes(self._model.graph)
        )
        return max(self.opset, OPSET_WITH_4_AND_16_BITS * has_new_types)

    def graph_with_weights(self) -> ir.Model:
        """Those in other files are read when they are asked for."""
        model: ir.Model = ir.from_proto(self._model)
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            value.const_value = self._found(value.const_value)
        for node in model.graph.all_nodes():
            for name in [name for name, x in node.attributes.items() if isinstance(x.value, ir.ExternalTensor)]:
                node.attributes[name] = ir.AttrTensor(name, self._found(node.attributes[name].value))
        model.graph.sort()
        return model

    def _found(self, tensor: Any) -> Any:
        """In a hub's cache, the file that holds it has another name, in another folder."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        file, place = self._data_files[str(tensor.location)], (tensor.offset, tensor.length, tensor.dtype)
        return ir.ExternalTensor(file.name, *place, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent)

    def run(
        self, feed: Mapping[str, Array], margin: float = 0.0, seed: int = 0, moved: shaking.Moved = "decisions"
    ) -> dict[str, Any]:
        """With a `margin`, the decisions within it of their threshold are made at random, or results move by it."""
        if not margin or self.opset < shaking.FIRST_OPSET:
            return self._run(self._session, feed)
        if moved not in self._shaken:
            self._shaken[moved] = self._opened(shaking.shaken(self._reference, moved))
        settings = {shaking.MARGIN: np.array(margin, np.float32), shaking.SEED: np.array(seed, np.float32)}
        return self._run(self._shaken[moved], {**feed, **settings})

    def run_fused(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        """With quantised layers in integer kernels, as onnxruntime runs them by default."""
        return self._run(self._fused, feed)

    @cached_property
    def _fused(self) -> Session:
        return Session(self.path, model=self._reference)

    def _run(self, session: Session, feed: Mapping[str, Array]) -> dict[str, Any]:
        supply = Supply(self.noise)
        while supply.grows_for(raw := session.run({**feed, **supply.feed()})):
            pass
        return {name: raw[name] for name in self.output_names}

    def inner_tensors(self, feed: Mapping[str, Array], names: list[str]) -> dict[str, Any]:
        return {} if self.noise else self._opened(self._reference, names).run(feed)


def _inputs_of(model: onnx.ModelProto, path: Path) -> dict[str, Declared]:
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: declared_type(value) for value in model.graph.input if value.name not in stored}
    for name, (dtype, _) in inputs.items():
        if not hasattr(np, dtype) or np.dtype(dtype).kind not in "biuf":
            raise RefusalError(
                f"The input {name} of {path} is of the type {dtype}. Only tensors of numbers can be inputs."
            )
    for value in model.graph.output:
        if value.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            raise RefusalError(f"The output {value.name} of {path} is text. A static file gives only numbers.")
    return inputs


def _as_reference(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Noise]]:
    """With noise as inputs, and without the attributes that leave a kernel free to choose its result."""
    if not any(is_random(node) or _freedoms(node) for node in all_nodes(model.graph)):
        return model, []
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in all_nodes(copy.graph):
        for attribute in _freedoms(node):
            attribute.i = _SETTLED[node.op_type, attribute.name]
    return copy, lift_draws(copy)


def _freedoms(node: onnx.NodeProto) -> list[onnx.AttributeProto]:
    return [x for x in node.attribute if _SETTLED.get((node.op_type, x.name), x.i) != x.i]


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


def _adopt_opset(function: onnx.FunctionProto, opset: int) -> None:
    """Where its operators are the same in both. Converting them takes types, which a file need not note."""
    nodes = [*function.node, *(x for node in function.node for inner in subgraphs(node) for x in all_nodes(inner))]
    names = {node.op_type for node in nodes if node.domain in STANDARD}
    for own in (entry for entry in function.opset_import if entry.domain in STANDARD):
        with contextlib.suppress(onnx.defs.SchemaError):
            if all(len({onnx.defs.get_schema(x, n).since_version for n in (own.version, opset)}) == 1 for x in names):
                own.version = opset


def _written_out(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """With its local functions and its sparse initializers written out."""
    for function in model.functions:
        _adopt_opset(function, opset_of(model))
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise RefusalError(f"The local functions of {path} cannot be written out ({first_line(error)}).") from error
    if _levels(model.graph) > MOST_LEVELS:
        raise RefusalError(f"{path} has subgraphs more than {MOST_LEVELS} levels deep, which is more than is read.")
    for graph in (model.graph, *(inner for node in all_nodes(model.graph) for inner in subgraphs(node))):
        graph.initializer.extend(_dense(stored, path) for stored in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    return model
