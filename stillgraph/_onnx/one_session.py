"""Puts several graphs into one model, of which each run computes one. It is never saved. Needs no torch.

onnxruntime repacks the weights of each product, and shares equal ones only within one session.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from stillgraph._onnx.block_products import DOMAIN, share_block_products
from stillgraph._onnx.external_data import entries_of
from stillgraph._onnx.files import inferred

CHOICE = "part"  # the input with the number of the graph to run


def name_in(part: int, name: str) -> str:
    return f"{part}:{name}"


def output_in(part: int, name: str) -> str:
    return f"{name_in(part, name)}/output"


def side_by_side(models: Sequence[onnx.ModelProto], folder: Path) -> onnx.ModelProto:
    """The outputs of the graphs that do not run are empty. `folder` has the weights."""
    inputs, nodes, outputs = [helper.make_tensor_value_info(CHOICE, TensorProto.INT64, [])], [], []
    matrices: dict[str, TensorProto] = {}
    for part, model in enumerate(models):
        graph = _renamed(model.graph, part, matrices)
        share_block_products(graph, matrices, folder)
        inputs += graph.input
        del graph.input[:]
        found = inferred(model) if any(not value.HasField("type") for value in model.graph.output) else {}
        kinds = {output_in(part, x.name): found.get(x.name, x).type.tensor_type.elem_type for x in model.graph.output}
        outputs += [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
        number, is_chosen = f"/number_{part}", f"/is_chosen_{part}"
        nodes += [
            helper.make_node("Constant", [], [number], value=helper.make_tensor("", TensorProto.INT64, [], [part])),
            helper.make_node("Equal", [CHOICE, number], [is_chosen]),
            helper.make_node("If", [is_chosen], list(kinds), then_branch=graph, else_branch=_empty(kinds)),
        ]
    whole = helper.make_graph(nodes, "tiers", inputs, outputs, list(matrices.values()))
    opsets = [*models[0].opset_import, helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(whole, opset_imports=opsets, ir_version=models[0].ir_version)


def _renamed(graph: onnx.GraphProto, part: int, matrices: dict[str, TensorProto]) -> onnx.GraphProto:
    """With names that no other graph has. Its matrices go to those of the whole, by their place in the weights' file.

    Other weights stay, since onnxruntime's rewrites of convolutions and of integers look only into their own graph.
    """
    names = {"": ""} | {value.name: name_in(part, value.name) for value in graph.input}
    new: onnx.GraphProto = onnx.GraphProto.FromString(graph.SerializeToString())
    del new.initializer[:]
    scales = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
    for tensor in graph.initializer:
        is_matrix = len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT and tensor.name not in scales
        if is_matrix and tensor.data_location == tensor.EXTERNAL:
            name = names[tensor.name] = f"/matrix_{entries_of(tensor).get('offset')}_{tensor.dims[0]}"
            matrices[name] = TensorProto.FromString(tensor.SerializeToString())
            matrices[name].name = name
        else:
            new.initializer.append(tensor)

    def renamed(name: str) -> str:
        return names.get(name, f"{name_in(part, name)}/inner")

    for node in new.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
    for value in (*new.input, *new.output, *new.value_info, *new.initializer):
        value.name = renamed(value.name)
    for value in (x for x in new.output if x.name in names.values()):  # a branch cannot hand on what it was given
        new.node.append(helper.make_node("Identity", [value.name], [f"{value.name}/given"]))
        value.name = new.node[-1].output[0]
    return new


def _empty(kinds: dict[str, int]) -> onnx.GraphProto:
    values = {f"{name}/empty": kind for name, kind in kinds.items()}
    nodes = [
        helper.make_node("Constant", [], [x], value=helper.make_tensor("", kind, [0], [])) for x, kind in values.items()
    ]
    return helper.make_graph(
        nodes, "not chosen", [], [helper.make_tensor_value_info(*each, None) for each in values.items()]
    )
