"""A file for any batch beside the fixed one."""

from pathlib import Path
from typing import Any

import common
import torch
import zoo

import stillgraph

MODELS = ("ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn", "retinanet_resnet50_fpn")
BATCH = 8


def measure(name: str, provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    """Through `load`, as a share of the fixed file's time on the same images, one after another."""
    model, photos = zoo.build(name), torch.stack(zoo.photos() * 2)[:BATCH]
    loaded = {}
    for kind in ("fixed", "batched"):
        path = folder / f"{kind}.onnx"
        stillgraph.export(model, (photos[:1],), path, dynamic_batch=kind == "batched", verify=False)
        loaded[kind] = stillgraph.load(path, provider=provider)
    found = {}
    for size in (1, BATCH):
        images = photos[:size].numpy()
        runs = {
            "fixed": lambda images=images: [loaded["fixed"](image[None]) for image in images],
            "batched": lambda images=images: loaded["batched"](images),
        }
        times = common.interleaved(runs, seconds / 3)
        found[f"batch of {size}"] = common.ratio(times["batched"], times["fixed"])
    return found
