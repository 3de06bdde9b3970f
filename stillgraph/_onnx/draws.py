"""Makes each random operator of a file read an input, so that the file and its export can get the same numbers.

Before: `RandomNormalLike(x)`. After: `noise[:rows, :columns] * scale + mean`, and the shape that it read is an output.
Inside loops, the noise has a first axis for the turns of each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from stillgraph._base.errors import RefusalError
from stillgraph._base.manifest import Array, Noise
from stillgraph._base.noise import Distribution, fixed_noise
from stillgraph._onnx.domains import opset_of
from stillgraph._onnx.files import all_nodes, inferred, subgraphs

LIFTED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_FIRST_OPSET = 9  # with `Expand`, and `Less` on all floats
_FIRST_WITH_CORNERS = 11  # with `Pad` by an input
_UNREAD = -1  # the shape that a draw reports if it is never reached


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in (*LIFTED, "Multinomial")


def distribution_of(op_type: str) -> Distribution:
    return "normal" if "Normal" in op_type else "uniform"


def require_liftable(model: onnx.ModelProto) -> None:
    def check(graph: onnx.GraphProto, first_opset: float) -> None:
        for node in graph.node:
            if is_random(node) and (node.op_type not in LIFTED or opset_of(model) < first_opset):
                raise RefusalError(
                    f"The {node.op_type} in the node {node.name or node.output[0]} cannot become an input of noise. "
                    f"That works for {', '.join(LIFTED)} from opset {_FIRST_OPSET} on, and inside If and Loop from "
                    f"opset {_FIRST_WITH_CORNERS} on."
                )
            for inner in subgraphs(node):
                check(inner, max(first_opset, _FIRST_WITH_CORNERS if node.op_type in ("If", "Loop") else np.inf))

    check(model.graph, _FIRST_OPSET)


def number_draws(model: onnx.ModelProto) -> None:
    """Each random operator gets its number as its `seed`, by which both the reference and the export know it."""
    for number, node in enumerate(filter(is_random, all_nodes(model.graph))):
        others = [x for x in node.attribute if x.name != "seed"]
        del node.attribute[:]
        node.attribute.extend([*others, helper.make_attribute("seed", float(number))])


class Supply:
    """The noise that a run is fed. A draw's shape may rest on the draws before it, so it grows from run to run."""

    def __init__(self, draws: Sequence[Noise]) -> None:
        self._shapes: dict[Noise, list[int] | None] = dict.fromkeys(draws)

    def feed(self) -> dict[str, Array]:
        return {
            draw.name: np.zeros((), np.float32) if shape is None else fixed_noise(draw.draw, draw.distribution, shape)
            for draw, shape in self._shapes.items()
        }

    def grows_for(self, outputs: Mapping[str, Array]) -> bool:
        """Whether that run lacked any. Only the first such draw grows, since it may change the later ones."""
        for draw, shape in self._shapes.items():
            read = outputs[f"{draw.name}_shape"].tolist()
            if _UNREAD not in read and (larger := list(map(max, read, shape or read))) != shape:
                self._shapes[draw] = larger
                return True
        return False


def lift_draws(model: onnx.ModelProto) -> list[Noise]:
    """Changes a model whose draws are numbered. It gets the inputs that are returned, and outputs for their shapes."""
    if not any(map(is_random, all_nodes(model.graph))):
        return []
    lifter, graph = _Lifter(model), model.graph
    for draw, shape in (read := lifter.lift(graph, [])).items():
        graph.node.append(helper.make_node("Identity", [shape], [f"{draw.name}_shape"]))
        graph.input.append(helper.make_tensor_value_info(draw.name, TensorProto.FLOAT, None))
        graph.output.append(_sizes(f"{draw.name}_shape"))
    return list(read)


def _sizes(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [None])


class _Lifter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._types, self._made = inferred(model), 0
        self._has_corners = opset_of(model) >= _FIRST_WITH_CORNERS
        self._nodes: list[onnx.NodeProto] = []

    def _name(self) -> str:
        self._made += 1
        return f"stillgraph_drawn_{self._made}"

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op_type, inputs, [name := self._name()], **attributes))
        return name

    def _stored(self, value: Any, dtype: Any = np.int64) -> str:
        return self._op("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def lift(self, graph: onnx.GraphProto, turns: Sequence[str]) -> dict[Noise, str]:
        """For each draw, the name in this graph of the shape that it read. `turns` are the counters of its loops."""
        outer, self._nodes, read = self._nodes, [], dict[Noise, str]()
        for node in [onnx.NodeProto.FromString(x.SerializeToString()) for x in graph.node]:
            if is_random(node):
                read |= self._draw(node, turns)
                continue
            if any(is_random(x) for inner in subgraphs(node) for x in all_nodes(inner)):
                read |= self._in_sides(node, turns) if node.op_type == "If" else self._in_loop(node, turns)
            self._nodes.append(node)
        del graph.node[:]
        graph.node.extend(self._nodes)
        self._nodes = outer
        return read

    def _in_sides(self, node: onnx.NodeProto, turns: Sequence[str]) -> dict[Noise, str]:
        sides = [(side, self.lift(side, turns)) for side in subgraphs(node)]
        read = {draw: self._name() for _, own in sides for draw in own}
        for side, own in sides:
            for draw in read:
                name, unread = self._name(), onnx.numpy_helper.from_array(np.array([_UNREAD], np.int64))
                giving = ("Identity", [own[draw]], {}) if draw in own else ("Constant", [], {"value": unread})
                side.node.append(helper.make_node(giving[0], giving[1], [name], **giving[2]))
                side.output.append(_sizes(name))
        node.output.extend(read.values())
        return read

    def _in_loop(self, node: onnx.NodeProto, turns: Sequence[str]) -> dict[Noise, str]:
        """The largest shape so far is carried."""
        (body,), read = subgraphs(node), {}
        for draw, shape in self.lift(body, [*turns, body.input[0].name]).items():
            before, after, read[draw] = self._name(), self._name(), self._name()
            body.node.append(helper.make_node("Less", [before, shape], [is_larger := self._name()]))
            body.node.append(helper.make_node("Where", [is_larger, shape, before], [after]))
            body.output.insert(len(body.input) - 1, _sizes(after))
            node.output.insert(len(body.input) - 2, read[draw])
            body.input.append(_sizes(before))
            node.input.extend([""] * (2 - len(node.input)) + [self._stored([_UNREAD])])
        return read

    def _draw(self, node: onnx.NodeProto, turns: Sequence[str]) -> dict[Noise, str]:
        given = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        draw = Noise(f"stillgraph_noise_{given['seed']:.0f}", distribution_of(node.op_type), int(given["seed"]))
        shape = self._op("Shape", node.input[0]) if node.input else self._stored(given["shape"])
        counters = [self._op("Reshape", turn, self._stored([1])) for turn in turns]
        whole = self._op("Concat", *(self._op("Add", turn, self._stored([1])) for turn in counters), shape, axis=0)
        drawn = self._corner(draw.name, whole) if self._has_corners else self._op("Expand", draw.name, whole)
        for _ in turns:
            drawn = self._op("Gather", drawn, self._stored(-1))
        if node.op_type == "Bernoulli":
            value = self._op("Less", drawn, self._op("Cast", node.input[0], to=TensorProto.FLOAT))
        else:
            scale, shift = (self._stored(x, np.float32) for x in scale_and_shift(node.op_type, given))
            value = self._op("Add", self._op("Mul", drawn, scale), shift)
        like = self._types.get(node.input[0]) if node.input else None
        usual = (like and like.type.tensor_type.elem_type) or TensorProto.FLOAT
        self._nodes.append(helper.make_node("Cast", [value], node.output, node.name, to=given.get("dtype", usual)))
        return {draw: whole}

    def _corner(self, noise: str, shape: str) -> str:
        """Zeros stand for what the noise lacks. A first axis is added for the while, since a scalar has no corner."""
        shape = self._op("Concat", self._stored([1]), shape, axis=0)
        zeros = self._op("Sub", shape, shape)
        ranked = self._op("Expand", noise, self._op("Add", zeros, self._stored(1)))
        lacking = self._op("Sub", shape, self._op("Shape", ranked))
        return self._op("Gather", self._op("Pad", ranked, self._op("Concat", zeros, lacking, axis=0)), self._stored(0))


def scale_and_shift(op_type: str, attributes: dict[str, Any]) -> tuple[float, float]:
    shift = attributes.get("mean", attributes.get("low", 0.0))
    return attributes.get("scale", 1.0) if "Normal" in op_type else attributes.get("high", 1.0) - shift, shift
