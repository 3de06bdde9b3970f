"""Finds the nodes of any ONNX file that a target does not take."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from stillgraph._base.targets import Target
from stillgraph._onnx.domains import opset_of
from stillgraph._onnx.files import Fault, all_nodes, fixed_shape, inferred


@dataclass(frozen=True)
class _FileNode:
    node: onnx.NodeProto
    constants: Mapping[str, onnx.TensorProto]
    rank: int | None
    graph_inputs: Container[str]

    @property
    def output_count(self) -> int:
        return sum(map(bool, self.node.output))

    @property
    def only_converts_boundary(self) -> bool:
        return self.node.op_type in ("Cast", "Identity") and self.node.input[0] in self.graph_inputs

    def attribute(self, name: str) -> object:
        return next((onnx.helper.get_attribute_value(a) for a in self.node.attribute if a.name == name), None)

    def constant(self, place: int) -> list[float] | None:
        tensor = self.constants.get(self.node.input[place]) if place < len(self.node.input) else None
        if tensor is None:
            return None
        return [] if tensor.data_location == tensor.EXTERNAL else list(numpy_helper.to_array(tensor).flat)


def in_float64(model: onnx.ModelProto) -> list[str]:
    """The names of the nodes that give one."""
    types = inferred(model)
    wide = {name for name, value in types.items() if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE}
    return [node.name for node in model.graph.node if not wide.isdisjoint(node.output)]


def target_faults(model: onnx.ModelProto, target: Target) -> list[Fault]:
    types, nodes = inferred(model), list(all_nodes(model.graph))
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute if a.name == "value"}
    opset = opset_of(model)
    found, inputs = [], {value.name for value in model.graph.input}
    if target.newest_opset is not None and opset > target.newest_opset:
        found.append(Fault(str(opset), "opset", f"the newest that it reads is {target.newest_opset}"))
    for node in nodes:
        operands = node.input[1:] if node.op_type == "Where" else node.input
        data = types.get(next(iter(operands), ""), onnx.ValueInfoProto())
        kind, shape = data.type.tensor_type.elem_type, fixed_shape(data)
        dtype = str(onnx.helper.tensor_dtype_to_np_dtype(kind)) if kind else "?"
        facts = _FileNode(node, constants, None if shape is None else len(shape), inputs)
        for entry in target.restrictions:
            if entry.covers(node.op_type, dtype) and (entry.when is None or entry.when(facts)):
                found.append(Fault(node.name or node.output[0], node.op_type, f"{entry.problem} ({entry.source})"))
                break
    return found
