"""Builds and writes the ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype

from stillgraph._base.lines import SourceLine
from stillgraph._base.manifest import BATCH
from stillgraph._base.targets import Target
from stillgraph.exporters.to_onnx import elementwise, foreign, network, structural  # noqa: F401  (they register)
from stillgraph.exporters.to_onnx.builder import Builder
from stillgraph.rewrites.ir.graph import Node

MAX_INLINE_BYTES = 1900 << 20  # protobuf holds 2 GiB


def _declared(value: ir.Value, node: Node, name: str) -> ir.Value:
    value.name, value.shape, value.type = (
        name,
        ir.Shape([size if isinstance(size, int) else BATCH for size in node.shape]),
        ir.TensorType(from_torch_dtype(node.dtype)),
    )
    return value


def translate(
    inputs: Mapping[str, Node], outputs: Mapping[str, Node], opset: int, target: Target
) -> tuple[ir.Model, dict[Node, str], dict[str, SourceLine]]:
    """The model, the name of each node's tensor in it, and the line of each of its own nodes, by name."""
    g = Builder(opset, target)
    g.values.update({node: _declared(ir.Value(), node, name) for name, node in inputs.items()})
    g.first_input = g[next(iter(inputs.values()))]
    results: list[ir.Value] = []
    for name, node in outputs.items():
        value = g[node]
        if value.producer() is None or value in results:
            g.nodes.append(ir.node("Identity", [value], name=g.name("Identity")))
            value = g.nodes[-1].outputs[0]
        results.append(_declared(value, node, name))
    g.check_opset()
    graph = ir.Graph(
        [g[node] for node in inputs.values()],
        results,
        nodes=g.nodes,
        initializers=g.initializers,
        opset_imports={"": opset},
        name="stillgraph",
    )
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model = ir.Model(
        graph, ir_version=version, producer_name="stillgraph", producer_version=metadata.version("stillgraph")
    )
    return model, {node: value.name or "" for node, value in g.values.items()}, g.lines


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def write(model: ir.Model, path: Path, data_name: str | None) -> None:
    """With `data_name`, the weights go to that file beside `path`."""
    ir.save(model, path, format="protobuf", external_data=data_name)
