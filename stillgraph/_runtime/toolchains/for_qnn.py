"""Qualcomm's compiler for the HTP, through onnxruntime. On x86-64 it runs the result in an emulator."""

from typing import Any

import onnxruntime as ort
import onnxruntime_qnn as qnn

_CHIP = {"htp_arch": "75", "soc_model": "57"}  # Snapdragon 8 Gen 3


def build(path: str) -> tuple[Any, Any]:
    ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), **_CHIP})
    session = ort.InferenceSession(path, options, enable_fallback=False)
    parts = [
        (part.ep_name == qnn.get_ep_name(), [(node.name, node.op_type) for node in part.get_nodes()])
        for part in session.get_provider_graph_assignment_info()
    ]
    return lambda feed: session.run(None, feed), parts
