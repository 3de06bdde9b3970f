"""Rockchip's compiler, for the RK3588 in float16, and its simulator."""

from typing import Any

from rknn.api import RKNN


def build(path: str) -> tuple[Any, Any]:
    toolkit = RKNN(verbose=True)
    toolkit.config(target_platform="rk3588", disable_rules=["remove_parallel_gather"])  # that rule changes results
    steps = (
        lambda: toolkit.load_onnx(path),
        lambda: toolkit.build(do_quantization=False),
        lambda: toolkit.export_rknn("model.rknn"),
        toolkit.init_runtime,
    )
    if any(step() != 0 for step in steps):
        raise SystemExit(1)  # the reason is in its log
    return lambda feed: toolkit.inference(list(feed.values()), data_format=["nchw"] * len(feed)), []
