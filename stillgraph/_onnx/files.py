"""Reads anyone's ONNX file, and tells whether it is static. Needs no torch."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Manifest
from stillgraph._onnx.external_data import data_files, load_weights

PathLike = str | os.PathLike[str]

_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Compress", "Unique"}
_LFS_POINTER = b"version https://git-lfs"
_SHAPE_CONSTANT = 1024  # a larger initializer cannot decide a shape


@dataclass(frozen=True)
class Fault:
    node: str
    operator: str
    reason: str
    line: str = ""

    def __str__(self) -> str:
        return f"{self.operator} {self.node}: {self.reason}" + (f", from {self.line}" if self.line else "")


def existing_file(path: PathLike, what: str) -> Path:
    path = Path(path)
    if not path.is_file():
        raise UsageError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}; expected {what}.")
    return path


def read_model(path: PathLike, weights: bool = False) -> onnx.ModelProto:
    """With `weights`, external data is loaded too."""
    path = existing_file(path, "an ONNX file")
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(
                    f"{path} is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`."
                )
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if weights:
            load_weights(model, path)
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UsageError(f"{path} is not a whole ONNX file ({first_line(error)}).") from error
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{path} is not a whole ONNX file: it has no graph with outputs and an opset.")
    return model


def files_of(path: PathLike) -> list[Path]:
    """The file and those with its weights, as far as it can be read."""
    try:
        return [Path(path), *data_files(read_model(path), Path(path)).values()]
    except UsageError:
        return [Path(path)]


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def casts_to(node: onnx.NodeProto, dtype: int) -> bool:
    return node.op_type == "Cast" and onnx.helper.get_node_attr_value(node, "to") == dtype


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.type == a.GRAPH else a.graphs)]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def works_on_sequences(op_type: str) -> bool:
    return "Sequence" in op_type and op_type != "ReverseSequence"


def fixed_shape(value: onnx.ValueInfoProto) -> list[int] | None:
    tensor = value.type.tensor_type
    is_fixed = tensor.HasField("shape") and all(d.HasField("dim_value") and d.dim_value >= 0 for d in tensor.shape.dim)
    return [d.dim_value for d in tensor.shape.dim] if is_fixed else None


def fix_batch(model: onnx.ModelProto, size: int) -> None:
    """For a file of ours that takes any batch. Others stay as they are."""
    manifest = Manifest.read(metadata_of(model), "this file")
    if manifest and manifest.batch:
        for value in (*model.graph.input, *model.graph.output):
            for axis in value.type.tensor_type.shape.dim[:1]:
                axis.dim_value = size
        del model.graph.value_info[:]


def inferred(model: onnx.ModelProto, batch: int = 1) -> dict[str, onnx.ValueInfoProto]:
    """What ONNX's own inference finds from the inputs alone. The file's shape notes are ignored."""
    graph, declared = model.graph, {value.name for value in model.graph.input}
    large = [t for t in graph.initializer if math.prod(t.dims) > _SHAPE_CONSTANT or t.data_location == t.EXTERNAL]
    as_inputs = {t.name: onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer}
    large_names = {tensor.name for tensor in large}
    bare = onnx.helper.make_graph(
        graph.node,
        "bare",
        graph.input,
        [],
        [tensor for tensor in graph.initializer if tensor.name not in large_names],
    )
    light = onnx.helper.make_model(
        bare, opset_imports=model.opset_import, functions=model.functions, ir_version=max(model.ir_version, 4)
    )
    light.metadata_props.extend(model.metadata_props)
    fix_batch(light, batch)
    light.graph.input.extend(as_inputs[name] for name in large_names - declared)
    try:
        found = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    except onnx.shape_inference.InferenceError as error:
        raise UsageError(f"The graph is not valid ONNX ({first_line(error)}).") from error
    return as_inputs | {value.name: value for value in (*found.input, *found.value_info)}


def static_faults(model: onnx.ModelProto) -> list[Fault]:
    """Each node that keeps the graph from being static, but not those that only inherit an open shape."""
    fixed = {name for name, value in inferred(model).items() if fixed_shape(value) is not None} | {""}
    faults = [Fault(v.name, "input", "its shape is not fixed") for v in model.graph.input if v.name not in fixed]
    faults += [Fault(function.name, "function", "a local function") for function in model.functions]
    outermost = {name for node in model.graph.node for name in node.output}
    for node in all_nodes(model.graph):
        name = node.name or next(iter(node.output), "")
        is_inner = not outermost.issuperset(node.output)
        if subgraphs(node):
            reason = "control flow"
        elif node.op_type in _DATA_DEPENDENT:
            reason = "its shape depends on the data"
        elif node.domain not in ("", "ai.onnx"):
            reason = f"it is in the domain {node.domain}"
        elif works_on_sequences(node.op_type):
            reason = "it works on a sequence"
        elif not is_inner and fixed.issuperset(node.input) and not fixed.issuperset(node.output):
            reason = "shape inference finds no fixed shape"
        else:
            continue
        faults.append(Fault(name, node.op_type, f"{reason}, inside a subgraph" if is_inner else reason))
    return faults
