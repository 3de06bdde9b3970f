"""How export time, latency and memory grow with ten times the pixels, batch, classes or capacity."""

from pathlib import Path
from typing import Any

import common
import torch
import torchvision

import stillgraph

SMALL = {"side": 128, "batch": 1, "classes": 9, "capacity": 512}
LARGE = {"pixels": {"side": 405}, "batch": {"batch": 10}, "classes": {"classes": 90}, "capacity": {"capacity": 5120}}


def _images(side: int, batch: int, **_: int) -> list[torch.Tensor]:
    return list(torch.rand(batch, 3, side, side, generator=torch.Generator().manual_seed(0)))


def _export(path: Path, settings: dict[str, int]) -> float:
    """SSDLite: its network is so light that post-processing shows."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        "ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=settings["classes"], topk_candidates=1000
    )
    model.transform.fixed_size = (settings["side"],) * 2
    args, export = (_images(**settings),), stillgraph.export
    return common.timed(lambda: export(model, args, path, capacity={"nms": settings["capacity"]}, verify=False))[1]


def measure(provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    """Each figure as a multiple of the small job's."""
    found, runs = {}, {}
    for name, change in {"small": {}, **LARGE}.items():
        settings, path = SMALL | change, folder / f"{name}.onnx"
        export_s, export_mb = common.in_new_process(_export, path, settings)
        arrays = [image.numpy() for image in _images(**settings)]
        run_mb = common.in_new_process(common.run_once, path, provider, arrays)[1]
        found[name] = {"export time": export_s, "export memory": export_mb, "run memory": run_mb}
        runs[name] = common.runner(path, provider, arrays)
    times = common.interleaved(runs, seconds / 2)
    return {
        name: {key: value / found["small"][key] for key, value in found[name].items()}
        | {"latency": common.ratio(times[name], times["small"])["median"]}
        for name in LARGE
    }
