"""The command that makes a file static, or why there is none. Needs no torch."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Mapping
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
    settings = [name for name, (dtype, shape) in file.inputs.items() if "int" in dtype and shape == []]
    needs_values = _reach(model, file.inputs, _SIZE_INPUTS) or _reach(model, settings, {"If": [0]})
    shapes = None if needs_values else _shapes_that_run(file)
    if shapes is None:
        names = ", ".join(f"{name!r}: ..." for name in file.inputs)
        return [
            f"It takes a real input to find its sizes. Save one with numpy.savez('sample.npz', **{{{names}}}).",
            f"Then, to make it static: {shlex.join([*command, '--input', 'sample.npz'])}",
        ]
    given = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if not is_fixed(file.inputs[name])]
    words = [word for text in given for word in ("--input", text)]
    note = ["It leaves sizes open, and runs with those below. Put your own in their place."] if given else []
    return [*note, f"To make it static: {shlex.join([*command, *words])}"]


def _reach(model: onnx.ModelProto, inputs: Iterable[str], places: Mapping[str, list[int]]) -> bool:
    """Whether their values get to those inputs of operators. Noise decides no capacity, and is no sampling rate."""
    from_values = set(inputs)
    for node in all_nodes(model.graph):
        if any(node.input[at] in from_values for at in places.get(node.op_type, ()) if at < len(node.input)):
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
    """An open first axis is taken for the batch, and beside that the second axis of a recurrent state."""
    has_batch = any(len(shape) > 1 and not isinstance(shape[0], int) for _, shape in inputs.values() if shape)
    found = {}
    for name, (_, shape) in inputs.items():
        batch = int(bool(shape and isinstance(shape[0], int) and len(shape) == 3)) if has_batch else None
        found[name] = [n if isinstance(n, int) else 1 if axis == batch else size for axis, n in enumerate(shape or ())]
    return found
