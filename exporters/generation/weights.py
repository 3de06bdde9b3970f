"""Finds the large matrices of a translated graph, and stores an embedding that is tied to the output layer once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass

_SMALLEST_SIDE = 16


def matrix_in(value: ir.Value | None) -> torch.Tensor | None:
    """A stored matrix of floats. A large one is still a view of the model's own weight."""
    tensor = value.const_value if value is not None and value.is_initializer() else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2:
        return None
    raw = getattr(tensor, "raw", None)
    matrix = raw if isinstance(raw, torch.Tensor) else torch.from_numpy(tensor.numpy().copy())
    return matrix if min(matrix.shape) >= _SMALLEST_SIDE else None


def is_product(node: ir.Node) -> bool:
    """By its second input as that is, with or without a bias."""
    usual = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    return node.op_type in ("MatMul", "Gemm") and all(x.value == usual[name] for name, x in node.attributes.items())


def is_lookup(node: ir.Node) -> bool:
    return node.op_type == "Gather" and not node.attributes.get_int("axis", 0)


class Replacement:
    """Nodes that take the place of one."""

    def __init__(self, graph: ir.Graph, old: ir.Node) -> None:
        self._graph, self._old, self._nodes, self._stored = graph, old, list[ir.Node](), 0

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{self._old.name}/{op_type}_{len(self._nodes)}"
        result = ir.Value(name=f"{name}:0")
        self._nodes.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
        self._nodes[-1].doc_string = self._old.doc_string
        return result

    def stored(self, tensor: ir.TensorProtocol) -> ir.Value:
        self._stored += 1
        value = ir.val(f"{self._old.name}/const_{self._stored}", tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def ints(self, values: Sequence[int]) -> ir.Value:
        return self.stored(ir.tensor(np.array(values, np.int64)))

    def finish(self, result: ir.Value) -> None:
        weights = [x for x in self._old.inputs if x is not None and x.is_initializer()]
        ir.convenience.replace_nodes_and_values(
            self._graph, self._old, [self._old], self._nodes, self._old.outputs, [result]
        )
        for weight in (x for x in weights if not x.uses() and x.name in self._graph.initializers):
            del self._graph.initializers[weight.name or ""]


def store_tied_once(model: ir.Model) -> None:
    """Before: a table, and its transpose for the logits. After: `Gemm` reads the table with `transB`."""
    graph = model.graph
    tables = [(x.inputs[0], table) for x in graph if is_lookup(x) and (table := matrix_in(x.inputs[0])) is not None]
    for node in [x for x in graph if x.op_type == "MatMul"]:
        rows, weight = node.inputs[0], matrix_in(node.inputs[1])
        tied = (x for x, table in tables if weight is not None and weight.T.is_set_to(table))
        if weight is not None and (shared := next(tied, None)) is not None:
            new, (depth, columns) = Replacement(graph, node), weight.shape
            product = new.op("Gemm", new.op("Reshape", rows, new.ints([-1, depth])), shared, transB=1)
            new.finish(new.op("Reshape", product, new.ints([*_shape_of(model, node.outputs[0])[:-1], columns])))


def _shape_of(model: ir.Model, value: ir.Value) -> tuple[int, ...]:
    if value.shape is None:
        ShapeInferencePass()(model)
    assert value.shape is not None
    return value.shape.numpy()
