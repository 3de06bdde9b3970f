"""Cuts a static graph into parts for a device, which hold the network, and parts for its host. Needs no torch.

The network is the layers with learned weights, and the floats that lead to one. But what leads to an index or a
coordinate on the way to a later layer, as a detector's proposals do, stays on the host with the other decisions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from stillgraph._base.manifest import Place
from stillgraph._onnx.files import inferred, read_model

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU")
_BY_COORDINATES = ("RoiAlign", "GridSample")
_BY_INDEX = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_FEWEST_VALUES, _LOOKED_AT = 32, 1 << 16  # a matrix that converts boxes or counts has few distinct entries


@dataclass
class Piece:
    runs_on: Place
    model: onnx.ModelProto


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.values = model, inferred(model)
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes = list(model.graph.node)
        self.maker = {name: at for at, node in enumerate(self.nodes) for name in node.output}
        self.fixed = {"", *self.stored}  # what rests on no input
        for node in self.nodes:
            self.fixed.update(node.output if self.fixed.issuperset(node.input) else ())
        self.layers = {at for at, node in enumerate(self.nodes) if self._is_layer(node)}

    def ancestors(self, names: Iterable[str], follows: Callable[[NodeProto], Iterable[str]]) -> set[int]:
        found, todo = set[int](), list(names)
        while todo:
            if (at := self.maker.get(todo.pop())) is not None and at not in found:
                found.add(at)
                todo += follows(self.nodes[at])
        return found

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in _LAYERS or node.output[0] in self.fixed:
            return False
        weights = [name for name in node.input[:2] if name in self.fixed]
        weights += [name for at in self.ancestors(weights, lambda x: x.input[:1]) for name in self.nodes[at].input[:1]]
        arrays = (numpy_helper.to_array(self.stored[name]).ravel() for name in weights if name in self.stored)
        return any(len(np.unique(x[:: x.size // _LOOKED_AT + 1])) >= _FEWEST_VALUES for x in arrays)

    def _is_number(self, name: str) -> bool:
        """A float, or the levels that stand for one."""
        is_quantised = name in self.maker and self.nodes[self.maker[name]].op_type == "QuantizeLinear"
        return is_quantised or self.values[name].type.tensor_type.elem_type in _FLOATS

    def _deciding(self, node: NodeProto) -> list[str]:
        """Those of its inputs that are indices, truth values or coordinates."""
        given = [name for name in node.input if name not in self.fixed]
        coordinates = node.input[1:2] if node.op_type in _BY_COORDINATES else ()
        return [name for name in given if name in coordinates or not self._is_number(name)]

    def network(self) -> set[int]:
        results = [self.nodes[at].output[0] for at in self.layers]
        leading = self.ancestors(results, lambda node: set(node.input) - {*self._deciding(node)} - self.fixed)
        deciding = (name for at in leading for name in self._deciding(self.nodes[at]))
        decisions = self.ancestors(deciding, lambda node: () if node.output[0] in results else node.input)
        network = set(self.layers)
        for at in sorted(leading - decisions):
            node = self.nodes[at]
            is_amid_layers = any(self.maker.get(name) in network for name in node.input)
            if not self._deciding(node) or (is_amid_layers and node.op_type not in (*_BY_COORDINATES, *_BY_INDEX)):
                network.add(at)
        return network


def _stages(graph: _Graph, network: set[int]) -> dict[int, int]:
    """The host has the even ones. The device's nodes run as early as they can, and the host's as late."""
    stages: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        if node.output[0] not in graph.fixed:
            after = max((stages.get(graph.maker.get(name, -1), 0) for name in node.input), default=0)
            stages[at] = after + (after % 2 != (at in network))
    latest = dict.fromkeys(stages, (max(stages.values(), default=0) + 1) // 2 * 2)
    for at in reversed(stages):
        stages[at] = stages[at] if at in network else latest[at] // 2 * 2
        for maker in {graph.maker.get(name, -1) for name in graph.nodes[at].input} & latest.keys():
            latest[maker] = min(latest[maker], stages[at])
    return stages


def has_layers(path: Path) -> bool:
    return bool(_Graph(read_model(path, weights=True)).layers)


def pieces_of(model: onnx.ModelProto) -> list[Piece]:
    """In the order in which they run; none if it has no layer. The model holds its weights."""
    graph = _Graph(model)
    if not graph.layers:
        return []
    stages, results = _stages(graph, graph.network()), [value.name for value in model.graph.output]
    constant = [name for name in results if name in graph.fixed]
    last = (max(stages.values()) + bool(constant)) // 2 * 2 if constant else max(stages.values())
    pieces = []
    for stage in sorted({*stages.values(), last}):
        own = {at for at in stages if stages[at] == stage}
        later = {name for at in stages if stages[at] > stage for name in graph.nodes[at].input} | set(results)
        outputs = [name for at in sorted(own) for name in graph.nodes[at].output if name in later]
        outputs += constant * (stage == last)
        pieces.append(Piece("device" if stage % 2 else "host", _cut(graph, own, outputs)))
    return pieces


def _cut(graph: _Graph, own: set[int], outputs: list[str]) -> onnx.ModelProto:
    """It computes its constants itself."""
    read = [*outputs, *(name for at in sorted(own) for name in graph.nodes[at].input)]
    own = own | graph.ancestors((name for name in read if name in graph.fixed), lambda node: node.input)
    nodes = [graph.nodes[at] for at in sorted(own)]
    given = dict.fromkeys(name for node in nodes for name in node.input if name and graph.maker.get(name) not in own)
    cut = helper.make_graph(
        nodes,
        graph.model.graph.name,
        [graph.values[name] for name in given if name not in graph.stored],
        [graph.values[name] for name in outputs],
        [graph.stored[name] for name in given if name in graph.stored],
    )
    whole = graph.model
    return helper.make_model(
        cut,
        opset_imports=whole.opset_import,
        ir_version=whole.ir_version,
        producer_name=whole.producer_name,
        producer_version=whole.producer_version,
    )
