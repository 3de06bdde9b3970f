"""Makes several files read one copy of their weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

_SMALLEST = 1024  # bytes; runtimes read shapes and axes from the graph itself
_ALIGNMENT = 64


def write_sharing(sources: Mapping[Path, Path], data: Path) -> None:
    """Writes the model at each value to its key, with the weights in `data`, which lies beside those."""
    offsets: dict[bytes, int] = {}
    with data.open("wb") as file:
        for path, source in sources.items():
            model = ir.load(source, format="protobuf")
            for value in model.graph.initializers.values():
                tensor = value.const_value
                assert tensor is not None
                content = tensor.tobytes()
                if len(content) < _SMALLEST:
                    value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
                    continue
                if (digest := hashlib.sha256(content).digest()) not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[digest] = file.tell()
                    file.write(content)
                value.const_value = ir.ExternalTensor(
                    data.name,
                    offsets[digest],
                    len(content),
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=value.name or "",
                )
            ir.save(model, path, format="protobuf")
