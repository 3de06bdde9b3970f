"""Makes several files read one copy of their weights."""

from __future__ import annotations

import hashlib
from pathlib import Path

import onnx_ir as ir

_SMALLEST = 1024  # bytes; runtimes read shapes and axes from the graph itself
_ALIGNMENT = 64


class SharedWeights:
    """One file of weights, in which equal tensors stand once."""

    def __init__(self, data: Path) -> None:
        self._data, self._offsets = data, dict[bytes, int]()
        data.write_bytes(b"")

    def write(self, model: ir.Model, path: Path) -> None:
        """`path` lies beside the weights. Afterwards the model holds none of them in memory."""
        with self._data.open("ab") as file:
            for value in model.graph.initializers.values():
                tensor = value.const_value
                assert tensor is not None
                content = tensor.tobytes()
                if len(content) < _SMALLEST:
                    value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
                    continue
                if (digest := hashlib.sha256(content).digest()) not in self._offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    self._offsets[digest] = file.tell()
                    file.write(content)
                value.const_value = ir.ExternalTensor(
                    self._data.name,
                    self._offsets[digest],
                    len(content),
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=value.name or "",
                )
        ir.save(model, path, format="protobuf")
