"""TensorRT for RTX builds an engine on any machine. Running one takes a GPU."""

from typing import Any

import onnx
import tensorrt_rtx as trt


def build(path: str) -> tuple[Any, Any]:
    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        error, nodes = parser.get_error(0), onnx.load(path, load_external_data=False).graph.node
        where = f"{nodes[error.node()].name}: " if 0 <= error.node() < len(nodes) else ""
        raise RuntimeError(where + error.desc())
    if builder.build_serialized_network(network, builder.create_builder_config()) is None:
        raise SystemExit(1)  # the reason is in its log
    return None, []
