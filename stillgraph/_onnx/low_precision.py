"""Finds what a file computes in 8 or 16 bits. It reads the graph alone, whoever made or converted it."""

from __future__ import annotations

import onnx

from stillgraph._base.manifest import Manifest
from stillgraph._onnx.files import PathLike, inferred, read_model

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_FLOATS = (*_HALVES, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear")
_WEIGHTS_AT = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3, "QLinearMatMul": 3, "Gather": 0}
_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "MatMulNBits")
_COORDINATES = ("RoiAlign", "GridSample")  # their second input
_CONVERTING = ("Cast", "DequantizeLinear", "Identity", *_QUANTISING)


def _may_have_any(graph: onnx.GraphProto) -> bool:
    casts = (a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to")
    types = {*casts, *(value.type.tensor_type.elem_type for value in graph.input)}
    return not types.isdisjoint(_HALVES) or any(node.op_type in _QUANTISING for node in graph.node)


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._nodes = list(model.graph.node)
        self._outputs = [value.name for value in model.graph.output]
        self._maker = {name: node for node in self._nodes for name in node.output}
        self._types = {name: value.type.tensor_type.elem_type for name, value in inferred(model).items()}
        self._stored = {tensor.name for tensor in model.graph.initializer}

    def _source(self, name: str) -> str:
        while name in self._maker and self._maker[name].op_type in _CONVERTING:
            name = self._maker[name].input[0]
        return name

    def _is_layer(self, node: onnx.NodeProto | None) -> bool:
        if node is None or node.op_type not in (*_WEIGHTS_AT, *_PRODUCTS):
            return False
        places = (0, 1) if node.op_type in _PRODUCTS else (_WEIGHTS_AT[node.op_type],)
        return any(self._source(node.input[place]) in self._stored for place in places)

    def _is_rounded(self, node: onnx.NodeProto) -> bool:
        """Whether it gives few bits of something that is no layer's own result."""
        if node.op_type not in _QUANTISING and self._types.get(node.output[0]) not in _HALVES:
            return False
        source = self._source(node.output[0])
        return source not in self._stored and not self._is_layer(self._maker.get(source))

    def rounded_decisions(self) -> list[onnx.NodeProto]:
        todo = list(self._outputs)
        for node in self._nodes:
            todo += node.input[1:2] if node.op_type in _COORDINATES else ()
            is_integer = self._types.get(node.output[0], _FLOATS[0]) not in _FLOATS and node.op_type not in _QUANTISING
            todo += node.output if is_integer and not node.op_type.startswith("QLinear") else ()
        reached: dict[str, onnx.NodeProto] = {}
        while todo:
            maker = self._maker.get(name := todo.pop())
            if maker is not None and name not in reached and not self._is_layer(maker) and not _checks_range(maker):
                reached[name] = maker
                todo += maker.input
        return [node for node in self._nodes if node.output[0] in reached and self._is_rounded(node)]


def _checks_range(node: onnx.NodeProto) -> bool:
    """`x - x` tells only whether `x` is finite."""
    return node.op_type == "Sub" and node.input[0] == node.input[1]


def rounded_decisions(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes in few bits that lead to a result, an integer, a truth value or a coordinate, with no layer between."""
    return _Graph(model).rounded_decisions() if _may_have_any(model.graph) else []


def conversion_fault(model: onnx.ModelProto, manifest: Manifest | None) -> str | None:
    """For a file of ours whose decisions have been quantised or halved."""
    if manifest is None or manifest.decides_in_16_bits:
        return None
    found = rounded_decisions(model)
    if model.producer_version.startswith("0.1.") and model.producer_name == "stillgraph":  # it did not note 16 bits
        found = [node for node in found if node.op_type in _QUANTISING]
    if not found:
        return None
    how = "quantised" if any(node.op_type in _QUANTISING for node in found) else "in 16 bits"
    first = next((node for node in found if node.doc_string), found[0])
    where = f"{first.op_type} {first.name}" + (f", from {first.doc_string}" if first.doc_string else "")
    return (
        f"this file's decisions are {how} in {len(found)} nodes, first {where}, so exact says nothing. "
        'Do not convert a file after its export: export with precision="int8" or "float16", or --precision'
    )


def delivery_fault(path: PathLike, manifest: Manifest | None) -> str | None:
    """For a file of ours that names a precision, and computes nothing in it."""
    if manifest is None or manifest.precision is None:
        return None
    graph, name = read_model(path).graph, manifest.precision.name
    stored = {tensor.data_type for tensor in graph.initializer}
    if name in ("int8", "w8a16"):
        has_products = any(layer.macs for layer in manifest.precision.kept)  # else it may have only lookups
        is_quantised = any(node.op_type in _QUANTISING for node in graph.node)
        is_delivered = is_quantised or (onnx.TensorProto.INT8 in stored and not has_products)
    else:
        is_delivered = onnx.TensorProto.FLOAT16 in stored
    return None if is_delivered else f"this file is said to be in {name}, but no layer computes in it. Export it again"
