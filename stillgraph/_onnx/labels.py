"""Makes a classifier's outputs tensors of numbers, and takes the names of its classes out. Needs no torch.

`ZipMap` gives the tensor that it reads. A label that is text becomes its place among the classes.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stillgraph._onnx.domains import ML
from stillgraph._onnx.files import casts_to

_MOVING = ("ArrayFeatureExtractor", "Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_NUMBERS_IN = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def lift_labels(model: onnx.ModelProto) -> list[str]:
    """Changes the model. One with several different lists of classes gets no names, and keeps its text."""
    graph = model.graph
    classifying = [node for node in graph.node if node.domain == ML]
    if not classifying and not any(entry.domain == ML for entry in model.opset_import):
        return []
    mapping = [node for node in classifying if node.op_type == "ZipMap"]
    listed = [x for node in classifying for x in node.attribute if "classlabels" in x.name]
    texts = {_names(x.string_data) for x in graph.initializer if x.data_type == TensorProto.STRING}
    texts |= {_names(x.strings) for x in listed if x.strings}
    outermost = [x for node in mapping for x in node.attribute] or listed  # others may be parts of an ensemble
    if len(lists := texts or {_names(x.ints) for x in outermost}) != 1:
        return []
    for node in mapping:
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        _retype(graph, _copies(graph, {node.output[0]}), TensorProto.FLOAT)
    _number_text(graph)
    return list(lists.pop())


def _names(labels: Iterable[bytes | int]) -> tuple[str, ...]:
    return tuple(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels)


def _copies(graph: onnx.GraphProto, names: set[str]) -> set[str]:
    """With all that holds their entries."""
    for node in graph.node:
        if (node.op_type in _MOVING or casts_to(node, TensorProto.STRING)) and node.input[0] in names:
            names.add(node.output[0])
    return names


def _retype(graph: onnx.GraphProto, names: set[str], dtype: int) -> None:
    for value in (x for x in (*graph.output, *graph.value_info) if x.name in names):
        value.type.CopyFrom(helper.make_tensor_type_proto(dtype, None))


def _number_text(graph: onnx.GraphProto) -> None:
    listing = [(node, x) for node in graph.node for x in node.attribute if x.name == "classlabels_strings"]
    stored = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.STRING]
    text = _copies(graph, {*(node.output[0] for node, _ in listing), *(tensor.name for tensor in stored)})
    if any(not text.isdisjoint(node.input) and node.output[0] not in text for node in graph.node):
        return
    for node, labels in listing:
        labels.CopyFrom(helper.make_attribute(_NUMBERS_IN[node.op_type], range(len(labels.strings))))
    for tensor in stored:
        places = np.arange(len(tensor.string_data), dtype=np.int64).reshape(tensor.dims)
        tensor.CopyFrom(numpy_helper.from_array(places, tensor.name))
    for node in (node for node in graph.node if casts_to(node, TensorProto.STRING) and node.output[0] in text):
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
    _retype(graph, text, TensorProto.INT64)
