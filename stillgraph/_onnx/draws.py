"""Makes each random operator of a file read an input, so that the file and its export can get the same numbers.

Before: `RandomNormalLike(x)`. After: `Expand(noise, Shape(x)) * scale + mean`, and that shape is an output.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from stillgraph._base.errors import RefusalError
from stillgraph._base.manifest import Noise
from stillgraph._onnx.files import all_nodes, inferred

_LIFTED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_FIRST_OPSET = 9  # with `Expand`, and `Less` on all floats


def lift_draws(model: onnx.ModelProto) -> list[Noise]:
    """Changes the model, which gets the inputs that are returned, and as its last outputs their shapes."""
    graph = model.graph
    outermost = {name for node in graph.node for name in node.output}
    random = [node for node in all_nodes(graph) if node.op_type in (*_LIFTED, "Multinomial")]
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    for node in random:
        if node.op_type not in _LIFTED or node.output[0] not in outermost or opset < _FIRST_OPSET:
            raise RefusalError(
                f"The {node.op_type} in the node {node.name or node.output[0]} cannot become an input of noise. That "
                f"works for {', '.join(_LIFTED)}, outside subgraphs, from opset {_FIRST_OPSET} on."
            )
    if not random:
        return []
    types, found, nodes = inferred(model), list[Noise](), []
    for node in graph.node:
        if node.op_type not in _LIFTED:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            continue
        found.append(
            Noise(f"stillgraph_noise_{len(found)}", "normal" if "Normal" in node.op_type else "uniform", len(found))
        )
        like = types.get(node.input[0]) if node.input else None
        nodes += _reading(node, found[-1].name, (like and like.type.tensor_type.elem_type) or TensorProto.FLOAT)
        graph.input.append(helper.make_tensor_value_info(found[-1].name, TensorProto.FLOAT, None))
        graph.output.append(helper.make_tensor_value_info(f"{found[-1].name}_shape", TensorProto.INT64, None))
    del graph.node[:]
    graph.node.extend(nodes)
    return found


def _reading(node: onnx.NodeProto, noise: str, usual_type: int) -> list[onnx.NodeProto]:
    given, nodes = {x.name: helper.get_attribute_value(x) for x in node.attribute}, list[onnx.NodeProto]()

    def step(op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{noise}_{len(nodes)}"
        name = f"{node.name or node.output[0]}/{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def stored(value: Any, dtype: Any = np.float32, output: str = "") -> str:
        return step("Constant", output=output, value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    shape = f"{noise}_shape"
    shape = step("Shape", node.input[0], output=shape) if node.input else stored(given["shape"], np.int64, shape)
    drawn = step("Expand", noise, shape)
    if node.op_type == "Bernoulli":
        value = step("Less", drawn, step("Cast", node.input[0], to=TensorProto.FLOAT))
    else:
        shift = given.get("mean", given.get("low", 0.0))
        scale = given.get("scale", 1.0) if "Normal" in node.op_type else given.get("high", 1.0) - shift
        value = step("Add", step("Mul", drawn, stored(scale)), stored(shift))
    step("Cast", value, output=node.output[0], to=given.get("dtype", usual_type))
    return nodes
