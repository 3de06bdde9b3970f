"""Google's LiteRT, on what onnx2tf makes of the file without TensorFlow."""

from pathlib import Path
from typing import Any

import onnx
import onnx2tf
from ai_edge_litert.interpreter import Interpreter


def build(path: str, chip: str) -> tuple[Any, Any]:
    save(path, chip)
    return load("saved/model.tflite", chip)


def save(path: str, chip: str) -> tuple[Any, Any]:
    model = onnx.load(path)
    onnx.save(model, "model.onnx")  # the converter writes to the file that it reads
    onnx2tf.convert(
        input_onnx_file_path="model.onnx",
        output_folder_path="converted",
        tflite_backend="flatbuffer_direct",
        not_use_onnxsim=True,
        keep_shape_absolutely_input_names=[value.name for value in model.graph.input],
        verbosity="error",
    )
    next(Path("converted").glob("*float32.tflite")).rename("saved/model.tflite")
    return None, []


def load(path: str, chip: str) -> tuple[Any, Any]:
    interpreter = Interpreter(path)
    interpreter.allocate_tensors()

    def run(feed: dict[str, Any]) -> list[Any]:
        for array, slot in zip(feed.values(), interpreter.get_input_details(), strict=True):
            interpreter.set_tensor(slot["index"], array.astype(slot["dtype"]).reshape(slot["shape"]))
        interpreter.invoke()
        return [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]

    return run, []
