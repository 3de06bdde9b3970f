"""Makes a copy of a file in which each decision that lies within a margin of its threshold may go the other way.

Before: `Greater(x, t)`. After: `Greater(x * (1 + margin * u), t)`, where `u` is a hash of `x` from -1 to 1.
Equal values stay equal, since ONNX says what becomes of ties.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from stillgraph._onnx.domains import ML
from stillgraph._onnx.files import all_nodes, casts_to, inferred, subgraphs

MARGIN, SEED = "stillgraph_margin", "stillgraph_seed"
FIRST_OPSET = 11
_COMPARING = ("Greater", "Less", "GreaterOrEqual", "LessOrEqual")
_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_OUTPUT_SCALES = {  # their places, in the operators that round to a level inside
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearConcat": 0,
}
_ADDING_UP = ("Conv", "ConvTranspose", "CumSum", "Gemm", "LayerNormalization", "MatMul", "ReduceMean", "ReduceSum")
_SPREAD = 1.0e7  # neighbouring floats get unrelated values of `u`


class _Shaker:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._typed = {name: kind for name, x in inferred(model).items() if (kind := x.type.tensor_type.elem_type)}
        self._floats = {name for name, kind in self._typed.items() if kind == TensorProto.FLOAT}
        self._nodes: list[onnx.NodeProto] = []
        self._made = 0

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._made += 1
        self._nodes.append(helper.make_node(op_type, inputs, [f"stillgraph_shaken_{self._made}"], **attributes))
        return str(self._nodes[-1].output[0])

    def _number(self, value: float) -> str:
        return self._op("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.float32)))

    def _scaled(self, x: str, share: str) -> str:
        return self._op("Mul", x, self._op("Add", self._number(1), share))

    def _shaken(self, x: str, unless_equal_to: str = "") -> str:
        finite = self._op("Clip", x, self._number(-1e20), self._number(1e20))
        hashed = self._op("Sin", self._op("Add", self._op("Mul", finite, self._number(_SPREAD)), SEED))
        moved = self._scaled(x, self._op("Mul", MARGIN, hashed))
        return self._op("Where", self._op("Equal", x, unless_equal_to), x, moved) if unless_equal_to else moved

    def shake(self, graph: onnx.GraphProto) -> None:
        for inner in (inner for node in graph.node for inner in subgraphs(node)):
            self.shake(inner)
        self._nodes = []
        for node in graph.node:
            self._add(onnx.NodeProto.FromString(node.SerializeToString()))
        del graph.node[:]
        graph.node.extend(self._nodes)

    def _add(self, node: onnx.NodeProto) -> None:
        given, later = {x.name: helper.get_attribute_value(x) for x in node.attribute}, []
        x = node.input[0] if node.input and node.input[0] in self._floats else ""
        is_to_integer = node.op_type == "Cast" and given["to"] in (TensorProto.INT32, TensorProto.INT64)
        if node.op_type == "NonMaxSuppression":
            node.input[1] = self._shaken(node.input[1])
            if any(node.input[3:4]):
                node.input[3] = self._op("Min", self._scaled(node.input[3], MARGIN), self._number(1))
        elif node.op_type in _QUANTISING and (x or node.input[0] not in self._typed):
            node.input[0] = self._shaken(node.input[0])
        elif (place := _OUTPUT_SCALES.get(node.op_type)) is not None and any(node.input[place : place + 1]):
            node.input[place] = self._scaled(node.input[place], MARGIN)
        elif node.domain == ML and node.op_type in ("LinearClassifier", "TreeEnsembleClassifier"):
            self._add_classifier(node, given.get("classlabels_int64s") or given["classlabels_ints"])
            return
        elif x and node.op_type in _COMPARING:
            node.input[0] = self._shaken(x, node.input[1])
        elif x and (node.op_type in ("Floor", "Ceil", "Round") or is_to_integer):
            node.input[0] = self._shaken(x, self._op("Floor", x))
        elif x and node.op_type in ("ArgMax", "ArgMin", "TopK"):
            node.input[0] = self._shaken(x)
            if node.op_type == "TopK":
                later = [
                    helper.make_node("GatherElements", [x, node.output[1]], node.output[:1], axis=given.get("axis", -1))
                ]
                node.output[0] = f"{node.input[0]}_best"
        self._nodes += [node, *later]

    def _add_classifier(self, node: onnx.NodeProto, labels: list[int]) -> None:
        """Its kernel's order of summing decides between classes that tie, so here equal scores may part too."""
        label, scores = node.output
        node.output[0] = f"{label}_unshaken"
        self._nodes.append(node)
        ramp = self._op("Constant", value=onnx.numpy_helper.from_array(np.linspace(-1, 1, len(labels), dtype="f")))
        size = self._op("Max", self._op("Abs", scores), self._number(1e-3))
        moved = self._op("Add", scores, self._op("Mul", size, self._op("Mul", MARGIN, ramp)))
        lower = self._op("Sub", scores, self._op("Sub", moved, scores))
        best, other = (self._op("ArgMax", x, axis=1, keepdims=0) for x in (moved, lower))
        known = self._op("Constant", value=onnx.numpy_helper.from_array(np.array(labels, np.int64)))
        inputs = [self._op("Equal", best, other), node.output[0], self._op("Gather", known, best)]
        self._nodes.append(helper.make_node("Where", inputs, [label]))


class _SumShaker(_Shaker):
    """Moves the results of sums instead, as another order of their terms would. Whole numbers stay."""

    def _is_rounded(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _ADDING_UP and node.output[0] in self._floats

    def _add(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)
        if self._is_rounded(node):
            result = node.output[0]
            node.output[0] = x = f"{result}_unshaken"
            self._nodes.append(helper.make_node("Identity", [self._shaken(x, self._op("Floor", x))], [result]))


class _HalfShaker(_SumShaker):
    """Moves what was computed in float16, where it becomes float32."""

    def _is_rounded(self, node: onnx.NodeProto) -> bool:
        is_widening = casts_to(node, TensorProto.FLOAT)
        return is_widening and self._typed.get(node.input[0], TensorProto.FLOAT16) == TensorProto.FLOAT16


Moved = Literal["decisions", "sums", "halves"]
_SHAKERS = {"decisions": _Shaker, "sums": _SumShaker, "halves": _HalfShaker}


def has_halves(model: onnx.ModelProto) -> bool:
    """Weights that are only stored in float16, and cast at once, are exact."""
    stored = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    return any(
        casts_to(node, TensorProto.FLOAT16) or (node.op_type != "Cast" and not stored.isdisjoint(node.input))
        for node in all_nodes(model.graph)
    )


def quantises(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _QUANTISING or node.op_type in _OUTPUT_SCALES for node in all_nodes(model.graph))


def shaken(model: onnx.ModelProto, moved: Moved = "decisions") -> onnx.ModelProto:
    """It has the two more inputs `MARGIN` and `SEED`."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _SHAKERS[moved](copy).shake(copy.graph)
    copy.graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in (MARGIN, SEED))
    return copy
