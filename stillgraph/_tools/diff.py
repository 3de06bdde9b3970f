"""Compares two ONNX graphs in structure and weights, whatever their tensors and nodes are called."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from stillgraph._onnx.files import PathLike, read_model


@dataclass
class _Tensor:
    """A tensor by how it is computed. Equal digests mean equal computations."""

    name: str
    what: str
    inputs: list[_Tensor] = field(default_factory=list)
    weights: onnx.TensorProto | None = None
    digest: bytes = b""

    def __post_init__(self) -> None:
        own = b"" if self.weights is None else _content(self.weights)
        self.digest = hashlib.sha256(b"".join([self.what.encode(), own, *(x.digest for x in self.inputs)])).digest()


def _content(tensor: onnx.TensorProto) -> bytes:
    array = numpy_helper.to_array(tensor)
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).digest()


def _weights(name: str, tensor: onnx.TensorProto) -> _Tensor:
    return _Tensor(
        name,
        f"weights {onnx.TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}",
        weights=tensor,
    )


def _attribute(attribute: onnx.AttributeProto, scope: dict[str, _Tensor], depth: int) -> str:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto):
        value = (
            f"graph {hashlib.sha256(b''.join(x.digest for x in _outputs(value, scope, depth + 1))).hexdigest()[:12]}"
        )
    elif isinstance(value, onnx.TensorProto):
        value = f"tensor {_weights('', value).digest.hex()[:12]}"
    return f"{attribute.name}={value.decode(errors='replace') if isinstance(value, bytes) else value}"


def _inputs(graph: onnx.GraphProto, depth: int = 0) -> list[_Tensor]:
    stored = {tensor.name for tensor in graph.initializer}
    found = []
    for place, value in enumerate(value for value in graph.input if value.name not in stored):
        tensor = value.type.tensor_type
        shape = ", ".join(str(d.dim_value) if d.HasField("dim_value") else "?" for d in tensor.shape.dim)
        kind = f"{onnx.TensorProto.DataType.Name(tensor.elem_type).lower()}[{shape}]"
        found.append(_Tensor(value.name, f"{'inner ' * depth}input {place}, {kind}"))
    return found


def _outputs(graph: onnx.GraphProto, outer: dict[str, _Tensor], depth: int = 0) -> list[_Tensor]:
    scope = (
        outer | {x.name: x for x in _inputs(graph, depth)} | {t.name: _weights(t.name, t) for t in graph.initializer}
    )
    for node in graph.node:
        inputs = [scope.get(name) or _Tensor("", "nothing") for name in node.input]
        if node.op_type == "Identity":
            scope[node.output[0]] = inputs[0]
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            scope[node.output[0]] = _weights(node.output[0], node.attribute[0].t)
        else:
            attributes = ", ".join(sorted(_attribute(attribute, scope, depth) for attribute in node.attribute))
            operator = f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").removeprefix(".")
            for place, name in enumerate(node.output):
                scope[name] = _Tensor(
                    node.name or name, f"{operator}({attributes}){f' output {place}' if place else ''}", inputs
                )
    return [scope.get(output.name) or _Tensor(output.name, "nothing") for output in graph.output]


def _earliest(a: _Tensor, b: _Tensor) -> str:
    """Follows differing inputs for as long as both sides do the same with them."""
    while a.what == b.what and a.inputs and len(a.inputs) == len(b.inputs):
        a, b = next((x, y) for x, y in zip(a.inputs, b.inputs, strict=True) if x.digest != y.digest)
    detail = ""
    if a.weights and b.weights and a.what == b.what:
        x, y = numpy_helper.to_array(a.weights), numpy_helper.to_array(b.weights)
        for place in np.argwhere(np.atleast_1d(x != y))[:1]:
            pair = np.atleast_1d(x)[tuple(place)], np.atleast_1d(y)[tuple(place)]
            detail = (
                f"\n{np.count_nonzero(x != y)} of {x.size} values differ; at {place.tolist()}, {pair[0]} and {pair[1]}"
            )
    sides = [
        f"  {side}: {x.name}: {x.what}{f', {len(x.inputs)} inputs' if x.inputs else ''}"
        for side, x in (("A", a), ("B", b))
    ]
    return "\n".join(sides) + detail


def first_difference(path_a: PathLike, path_b: PathLike) -> str | None:
    a, b = (read_model(path, weights=True) for path in (path_a, path_b))
    opsets = [{entry.domain or "ai.onnx": entry.version for entry in model.opset_import} for model in (a, b)]
    if any(opsets[0][domain] != opsets[1][domain] for domain in opsets[0].keys() & opsets[1].keys()):
        return f"The opsets differ: {opsets[0]} and {opsets[1]}."
    if a.functions or b.functions:
        from onnx.inliner import inline_local_functions

        a, b = inline_local_functions(a), inline_local_functions(b)
    for kind, tensors in (("input", _inputs), ("output", lambda graph: _outputs(graph, {}))):
        left, right = tensors(a.graph), tensors(b.graph)
        if len(left) != len(right):
            return f"A has {len(left)} {kind}s, and B has {len(right)}."
        for place, (x, y) in enumerate(zip(left, right, strict=True)):
            if x.digest != y.digest:
                where = "at" if kind == "input" else "on the way to"
                return f"The first difference, {where} {kind} {place}:\n{_earliest(x, y)}"
    return None
