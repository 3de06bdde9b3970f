"""Finds what two graphs compute alike, so that the second can go on from the first one's tensors. Needs no torch."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Sequence

import onnx

from stillgraph._base.manifest import Cut, HandedOver
from stillgraph._onnx.external_data import entries_of
from stillgraph._onnx.files import fixed_shape, inferred

_WORTH_IT = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU")


class _Numbering:
    """Tensors with one number have one value: they come from equal operators on equal inputs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, graph: onnx.GraphProto) -> dict[str, int]:
        found = {"": -1} | {value.name: self._number(value.SerializeToString()) for value in graph.input}
        found |= {tensor.name: self._number(_content(tensor)) for tensor in graph.initializer}
        for node in graph.node:
            step = node.op_type, *(found[name] for name in node.input), *(a.SerializeToString() for a in node.attribute)
            found |= {name: self._number((step, place)) for place, name in enumerate(node.output) if name}
        return found

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _content(tensor: onnx.TensorProto) -> Hashable:
    if tensor.data_location == tensor.EXTERNAL:
        return tensor.data_type, *tensor.dims, *sorted(entries_of(tensor).items())
    return tensor.data_type, *tensor.dims, onnx.numpy_helper.to_array(tensor).tobytes()


def find_cuts(tiers: Sequence[onnx.ModelProto]) -> list[Cut]:
    cuts = []
    for (smaller, first), (larger, second) in itertools.combinations(enumerate(tiers), 2):
        if names := _last_in_common(first, second):
            of_two, of_three = inferred(second, batch=2), inferred(second, batch=3)
            tensors = [_described(source, of_two[name], of_three[name]) for name, source in names.items()]
            cuts.append(Cut(smaller, larger, tensors))
    return cuts


def _described(source: str, value: onnx.ValueInfoProto, in_another_batch: onnx.ValueInfoProto) -> HandedOver:
    sizes = zip(fixed_shape(value) or (), fixed_shape(in_another_batch) or (), strict=True)
    shape = [size if size == other else None for size, other in sizes]
    return HandedOver(source, value.name, value.type.tensor_type.elem_type, shape)


def _last_in_common(first: onnx.ModelProto, second: onnx.ModelProto) -> dict[str, str]:
    """The last common tensors that depend on an input: for the name of each in `second`, its name in `first`."""
    numbering, from_data = _Numbering(), {value.name for value in first.graph.input}
    in_first, in_second = numbering.of(first.graph), numbering.of(second.graph)
    made: dict[int, str] = {}
    for node in first.graph.node:
        if not from_data.isdisjoint(node.input):
            from_data.update(node.output)
            made |= {in_first[name]: name for name in node.output if name}
    common = {name: made[number] for name, number in in_second.items() if number in made}
    if not any(node.op_type in _WORTH_IT and node.output[0] in common for node in second.graph.node):
        return {}
    return {name: common[name] for name in _needed(second.graph, common) if name in common}


def _needed(graph: onnx.GraphProto, given: Container[str]) -> dict[str, None]:
    needed = dict.fromkeys(value.name for value in graph.output)
    for node in reversed(graph.node):
        if any(name in needed and name not in given for name in node.output):
            needed |= dict.fromkeys(node.input)
    return needed


def start_at(model: onnx.ModelProto, tensors: Sequence[HandedOver]) -> None:
    """Makes those tensors inputs, and drops what only they needed."""
    given = {tensor.name for tensor in tensors}
    graph, needed = model.graph, _needed(model.graph, given)
    nodes = [node for node in graph.node if any(name in needed and name not in given for name in node.output)]
    stored = [tensor for tensor in graph.initializer if tensor.name in needed]
    for node in nodes:  # of two results, one may be given
        node.output[:] = [f"{name}/again" if name in given else name for name in node.output]
    graph.input.extend(onnx.helper.make_tensor_value_info(x.name, x.dtype, x.shape) for x in tensors)
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, stored))
