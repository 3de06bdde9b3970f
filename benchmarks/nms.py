"""Static NMS alone, with a slot for every box, beside torchvision's and onnxruntime's own."""

import statistics
from pathlib import Path
from typing import Any

import common
import torch
from torchvision.ops import nms

import stillgraph

COUNTS = (100, 300, 1000, 3000, 10_000, 30_000)


class Suppress(torch.nn.Module):
    def __init__(self, used: int | None = None) -> None:
        super().__init__()
        self.used = used

    def forward(self, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return nms(boxes, scores, 0.5)[: self.used]


def boxes_and_scores(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Equally crowded at every count."""
    generator = torch.Generator().manual_seed(0)
    corner = 5 * count**0.5 * torch.rand(count, 2, generator=generator)
    sides = 10 + 20 * torch.rand(count, 2, generator=generator)
    return torch.cat([corner, corner + sides], 1), torch.rand(count, generator=generator)


def clustered(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As a detector gives them: about 20 around each object."""
    objects, _ = boxes_and_scores(count // 20)
    generator = torch.Generator().manual_seed(1)
    boxes = 4 * objects[torch.randint(len(objects), (count,), generator=generator)]
    return boxes + 4 * torch.randn(count, 4, generator=generator), torch.rand(count, generator=generator)


def measure(count: int, provider: str, seconds: float, folder: Path, are_clustered: bool = False) -> dict[str, Any]:
    sample = clustered(count) if are_clustered else boxes_and_scores(count)
    stillgraph.export(Suppress(), sample, folder / "ours.onnx", capacity=count)
    stillgraph.export(Suppress(100), sample, folder / "first.onnx", capacity=count)
    common.export_with_torch(Suppress(), sample, folder / "native.onnx", dynamo=False)
    arrays = [tensor.numpy() for tensor in sample]
    runs = {
        "ours": common.runner(folder / "ours.onnx", provider, arrays),
        "ours, first 100": common.runner(folder / "first.onnx", provider, arrays),
        "onnxruntime": common.runner(folder / "native.onnx", provider, arrays),
        "torchvision": lambda: Suppress()(*sample),
    }
    times = common.interleaved(runs, seconds / 10)
    return {k: {"ms": statistics.median(t), "ratio": common.ratio(t, times["onnxruntime"])} for k, t in times.items()}
