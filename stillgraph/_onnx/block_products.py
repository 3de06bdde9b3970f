"""Writes products with quantised blocks as onnxruntime's `MatMulNBits`, in a model that is never saved. Needs no torch.

onnxruntime does the same when it loads a graph, but then each graph of a session gets its own copy of the weights.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from stillgraph._base.manifest import Array
from stillgraph._onnx.external_data import entries_of

DOMAIN = "com.microsoft"
_BITS = {TensorProto.UINT4: 4, TensorProto.UINT8: 8}
_ACTIVATIONS_IN_INT8 = 4  # the accuracy level that onnxruntime itself chooses
_MOST_BYTES = 1500 << 20  # protobuf holds 2 GiB. Further weights stay in their graphs


def share_block_products(graph: onnx.GraphProto, shared: dict[str, TensorProto], folder: Path) -> None:
    """The weights go to `shared`, by their place in the weights' file."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    blocked = {node.output[0]: node for node in graph.node if _is_blocked(node, stored)}
    room = _MOST_BYTES - sum(tensor.ByteSize() for tensor in shared.values())
    for node in graph.node:
        if node.op_type != "MatMul" or not (source := blocked.get(node.input[1])):
            continue
        parts, block = [stored[name] for name in source.input], helper.get_node_attr_value(source, "block_size")
        (depth, columns), bits = parts[0].dims, _BITS[parts[0].data_type]
        names = [f"/blocks_{'_'.join(entries_of(x)['offset'] for x in parts)}_{depth}/{at}" for at in range(3)]
        if names[0] not in shared:
            if (room := room - depth * columns * (bits + 2) // 8) < 0:
                continue
            levels, scales, zero_points = (numpy_helper.to_array(_copy(x), str(folder)).T for x in parts)
            packed = _packed(levels, bits, block).reshape(columns, -1, block * bits // 8)
            arrays = packed, scales.ravel(), _packed(zero_points, bits, 8 // bits).ravel()
            shared |= {name: numpy_helper.from_array(array, name) for name, array in zip(names, arrays, strict=True)}
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": _ACTIVATIONS_IN_INT8}
        node.CopyFrom(
            helper.make_node("MatMulNBits", [node.input[0], *names], node.output, node.name, None, DOMAIN, **sizes)
        )
    _drop_unread(graph, set(blocked))


def _is_blocked(node: onnx.NodeProto, stored: dict[str, TensorProto]) -> bool:
    if node.op_type != "DequantizeLinear" or len(node.input) != 3 or not all(name in stored for name in node.input):
        return False
    attributes, levels = {x.name: x.i for x in node.attribute}, stored[node.input[0]]
    is_external = all(stored[name].data_location == TensorProto.EXTERNAL for name in node.input)
    is_by_rows = attributes.get("axis") == 0 and attributes.get("block_size", 0) >= 16
    return is_external and is_by_rows and len(levels.dims) == 2 and levels.data_type in _BITS


def _copy(tensor: TensorProto) -> TensorProto:
    """Reading a tensor's values stores them in it."""
    copy: TensorProto = TensorProto.FromString(tensor.SerializeToString())
    return copy


def _packed(rows: Array, bits: int, multiple: int) -> Array:
    rows = np.pad(rows.view(np.uint8), [(0, 0), (0, -rows.shape[1] % multiple)])
    return rows if bits == 8 else (rows[:, ::2] & 15) | (rows[:, 1::2] << 4)


def _drop_unread(graph: onnx.GraphProto, dequantised: set[str]) -> None:
    read = {name for node in graph.node for name in node.input}
    unread = [at for at, node in enumerate(graph.node) if node.output[0] in dequantised and node.output[0] not in read]
    weights = {name for at in unread for name in graph.node[at].input}
    for at in reversed(unread):
        del graph.node[at]
    weights -= {name for node in graph.node for name in node.input}
    for at in reversed([at for at, tensor in enumerate(graph.initializer) if tensor.name in weights]):
        del graph.initializer[at]
