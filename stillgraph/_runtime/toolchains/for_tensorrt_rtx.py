"""TensorRT for RTX builds an engine on any machine. Running one takes a GPU."""

from typing import Any

import tensorrt_rtx as trt


def build(path: str) -> tuple[Any, Any]:
    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        error = parser.get_error(0)
        raise RuntimeError(f"{error.node_operator()} {error.node_name()}: {error.desc()}")
    if builder.build_serialized_network(network, builder.create_builder_config()) is None:
        raise SystemExit(1)  # the reason is in its log
    return None, []
