"""Qualcomm's compiler for the HTP, through onnxruntime. On x86-64 it runs the result in an emulator."""

from typing import Any

import onnxruntime as ort
import onnxruntime_qnn as qnn

# The version of each chip's HTP, and QNN's number for the chip.
_CHIPS = {
    "sm8450": (69, 36),
    "sm8475": (69, 42),
    "sm8550": (73, 43),
    "sm8650": (75, 57),
    "sm8750": (79, 69),
    "sm8850": (81, 87),
    "sc8380xp": (73, 60),
    "qcs9100": (73, 77),
}


def save(path: str, chip: str) -> tuple[Any, Any]:
    """A context for each partition, and an ONNX file through which onnxruntime calls them."""
    context = {"ep.context_enable": "1", "ep.context_file_path": "saved/model.onnx", "ep.context_embed_mode": "0"}
    return build(path, chip, **context)


def build(path: str, chip: str, **settings: str) -> tuple[Any, Any]:
    ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    options, (version, number) = ort.SessionOptions(), _CHIPS[chip]
    for key, value in {"session.record_ep_graph_assignment_info": "1", **settings}.items():
        options.add_session_config_entry(key, value)
    backend = {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": str(version), "soc_model": str(number)}
    options.add_provider_for_devices(devices, backend)
    session = ort.InferenceSession(path, options, enable_fallback=False)
    parts = [
        (part.ep_name == qnn.get_ep_name(), [(node.name, node.op_type) for node in part.get_nodes()])
        for part in session.get_provider_graph_assignment_info()
    ]
    return lambda feed: session.run(None, feed), parts


load = build
