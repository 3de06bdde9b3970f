"""What a file says of its inputs."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

import onnx

Declared = tuple[str, list[int | str] | None]  # the dtype, and the shape with a name for each open size


def declared_type(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        return str(value.type.WhichOneof("value")).rpartition("_")[0], None
    tensor = value.type.tensor_type
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    shape = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or f"axis{axis}"
        for axis, size in enumerate(tensor.shape.dim)
    ]
    return dtype, shape if tensor.HasField("shape") else None


def is_fixed(declared: Declared) -> bool:
    return declared[1] is not None and all(isinstance(size, int) for size in declared[1])


def input_flags(inputs: Mapping[str, Declared]) -> list[str]:
    """One for each input whose shape is open, with names in capitals for the user to replace."""
    flags = []
    for name, (dtype, shape) in inputs.items():
        sizes = [str(n) if isinstance(n, int) else re.sub(r"\W", "_", n).upper() for n in shape or ["shape"]]
        flags += [] if is_fixed((dtype, shape)) else [f"--input {shlex.quote(name)}={'x'.join(sizes)}"]
    return flags
