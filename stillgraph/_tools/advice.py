"""The command that makes a file static, or why there is none. Needs no torch."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from stillgraph._base.errors import StillgraphError, first_line
from stillgraph._onnx.declared import Declared, is_fixed
from stillgraph._onnx.files import all_nodes, subgraphs
from stillgraph._runtime.source_file import SourceFile

_SIDES, _LENGTHS = (224, 320, 640, 64, 32), (16, 128, 1024, 16000, 1)  # tried in this order
_SIZE_INPUTS = {"ConstantOfShape": [0], "Expand": [1], "OneHot": [1], "Pad": [1], "Range": [0, 1, 2], "Tile": [1]}


def advice_for(model: onnx.ModelProto, path: Path) -> list[str]:
    try:
        file = SourceFile(path)
    except StillgraphError as error:
        return [f"It cannot be made static. {first_line(error)}"]
    command = ["stillgraph", "export", str(path), "-o", f"{path.stem}.static.onnx"]
    shapes = None if _takes_size_from_values(model) else _shapes_that_run(file)
    if shapes is None:
        names = ", ".join(f"{name!r}: ..." for name in file.inputs)
        return [
            f"Its sizes take a real input to find. Save one with numpy.savez('sample.npz', **{{{names}}}).",
            f"Then, to make it static: {shlex.join([*command, '--input', 'sample.npz'])}",
        ]
    given = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if not is_fixed(file.inputs[name])]
    words = [word for text in given for word in ("--input", text)]
    note = ["It leaves sizes open, and runs with those below. Put your own in their place."] if given else []
    return [*note, f"To make it static: {shlex.join([*command, *words])}"]


def _takes_size_from_values(model: onnx.ModelProto) -> bool:
    """Nothing may bound such a size, and noise decides no capacity."""
    from_values = {value.name for value in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    for node in all_nodes(model.graph):
        if any(node.input[at] in from_values for at in _SIZE_INPUTS.get(node.op_type, ()) if at < len(node.input)):
            return True
        if node.op_type not in ("Shape", "Size") and not subgraphs(node) and not from_values.isdisjoint(node.input):
            from_values.update(node.output)
    return False


def _shapes_that_run(file: SourceFile) -> dict[str, list[int]] | None:
    if any(shape is None for _, shape in file.inputs.values()):
        return None
    is_image = any(len(shape or ()) == 4 for _, shape in file.inputs.values())
    for size in _SIDES if is_image else _LENGTHS:
        shapes, generator = _with_size(file.inputs, size), np.random.default_rng(0)
        with contextlib.suppress(Exception):  # onnxruntime's errors have no common base
            file.run({name: np.asarray(generator.random(shapes[name]), x[0]) for name, x in file.inputs.items()})
            return shapes
    return None


def _with_size(inputs: Mapping[str, Declared], size: int) -> dict[str, list[int]]:
    """An open first axis is taken for the batch, unless it is the only axis of all."""
    has_batch = any(len(shape or ()) > 1 for _, shape in inputs.values())
    return {
        name: [n if isinstance(n, int) else 1 if has_batch and not axis else size for axis, n in enumerate(shape or ())]
        for name, (_, shape) in inputs.items()
    }
