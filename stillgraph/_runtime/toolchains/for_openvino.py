"""Intel's OpenVINO, on the CPU."""

import sys
from typing import Any

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report the import


def save(path: str, chip: str) -> tuple[Any, Any]:
    import openvino

    # Constants in float16 would change the decisions.
    openvino.save_model(openvino.Core().read_model(path), "saved/model.xml", compress_to_fp16=False)
    return None, []


def build(path: str, chip: str) -> tuple[Any, Any]:
    import openvino

    # It would pick bfloat16 on a CPU that has it.
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed: list(model(feed).to_tuple()), []


load = build
