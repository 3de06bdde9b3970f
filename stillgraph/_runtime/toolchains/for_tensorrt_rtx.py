"""TensorRT for RTX builds an engine on any machine. Running one takes a GPU."""

from pathlib import Path
from typing import Any

import onnx
import tensorrt_rtx as trt


def engine_of(path: str, chip: str) -> Any:
    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        error, nodes = parser.get_error(0), onnx.load(path, load_external_data=False).graph.node
        where = f"{nodes[error.node()].name}: " if 0 <= error.node() < len(nodes) else ""
        raise RuntimeError(where + error.desc())
    config = builder.create_builder_config()
    if chip != "any":
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, chip.upper()), 0)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise SystemExit(1)  # the reason is in its log
    return engine


def build(path: str, chip: str) -> tuple[Any, Any]:
    Path("saved/model.engine").write_bytes(engine_of(path, chip))
    return None, []


save = build
