"""Rockchip's compiler, and its simulator."""

import ctypes
import itertools
import re
from pathlib import Path
from typing import Any

from rknn.api import RKNN

_LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +(CPU|NPU) (.*)")  # its number, operator, type and place, and last its name
_DISABLED_RULES = [
    "remove_parallel_gather",  # changes results
    "fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa",  # raises on the attention of YOLO11
    "reduce_tp_in_mesh_forward",  # these two do not end on a detector's post-processing
    "reduce_tp_in_mesh_backward",
    "fuse_rs_conv",  # nor this one on a mean over tokens
]


def build(path: str, chip: str) -> tuple[Any, Any]:
    toolkit = RKNN(verbose=True)
    toolkit.config(target_platform=chip, disable_rules=_DISABLED_RULES)
    steps = (
        lambda: toolkit.load_onnx(path),
        lambda: toolkit.build(do_quantization=False),
        lambda: toolkit.export_rknn("saved/model.rknn"),
        toolkit.init_runtime,
    )
    if any(step() != 0 for step in steps):
        raise SystemExit(1)  # the reason is in its log
    return lambda feed: toolkit.inference(list(feed.values()), data_format=["nchw"] * len(feed)), _partitions()


save = build


def _partitions() -> list[tuple[bool, list[tuple[str, str]]]]:
    """Only its log tells where each layer runs. This process writes that to the file `log`."""
    ctypes.CDLL(None).fflush(None)
    table = Path("log").read_text(errors="replace").rpartition("Network Layer Information Table")[2]
    layers = [row for row in _LAYER.findall(table) if row[0] not in ("InputOperator", "OutputOperator")]
    return [
        (place == "NPU", [(rest, operator) for operator, _, rest in rows])
        for place, rows in itertools.groupby(layers, key=lambda row: row[1])
    ]
