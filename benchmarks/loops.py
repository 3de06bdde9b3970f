"""How an export grows with ten times the turns of a loop, the branches, or the images of a batch."""

from pathlib import Path
from typing import Any

import common
import torch
from torchvision.ops import nms

import stillgraph

SIZES = {"turns": (20, 200), "branches": (6, 60), "images": (4, 40)}


def _until_small(x: torch.Tensor) -> torch.Tensor:
    states = [x]
    while x.abs().max() > 1:
        x = x * 0.5
        states.append(x)
    return torch.stack(states)


def _counting(scores: torch.Tensor) -> torch.Tensor:
    ids, count = torch.zeros(len(scores)), 0
    for place, score in enumerate(scores):
        if score > 0.5:
            count += 1
            ids[place] = count
    return ids


def _skipping_empty(images: torch.Tensor) -> list[torch.Tensor]:
    found = [torch.zeros(0, 5)] * len(images)
    for place, rows in enumerate(images):
        rows = rows[rows[:, 4] > 0.5]
        if len(rows):
            found[place] = rows[nms(rows[:, :4], rows[:, 4], 0.5)]
    return found


def _export(kind: str, size: int, path: Path) -> tuple[float, int]:
    torch.manual_seed(0)
    stillgraph.export(torch.sin, (torch.ones(2),), path)  # so that imports do not flatter the ratio
    model, x, capacity = {
        "turns": (_until_small, torch.full([8], 9.0), {"turns": size}),
        "branches": (_counting, torch.rand(size), None),
        "images": (_skipping_empty, torch.rand(size, 8, 5) + torch.tensor([0, 0, 1, 1, 0]), None),
    }[kind]
    result, seconds = common.timed(lambda: stillgraph.export(model, (x,), path, capacity=capacity))
    return seconds, result.nodes


def measure(folder: Path) -> dict[str, Any]:
    """Each figure as a multiple of the small job's."""
    found = {}
    for kind, sizes in SIZES.items():
        small, large = (
            (*made, peak) for made, peak in (common.in_new_process(_export, kind, n, folder / "m.onnx") for n in sizes)
        )
        found[kind] = {
            key: b / a for key, a, b in zip(("export time", "nodes", "export memory"), small, large, strict=True)
        }
    return found
