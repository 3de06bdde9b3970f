"""Keypoint decoding that resizes each heatmap to its own box size,
read with int() in a Python loop, before taking the argmax."""

import torch
import torch.nn.functional as F
from conformance.cases._inputs import random_boxes
from torch import nn

OPTIONS = {"capacity": 128}
MAY_REFUSE = True


class HeatmapDecoder(nn.Module):
    def forward(self, heatmaps, boxes):
        people = []
        for maps, box in zip(heatmaps, boxes):  # noqa: B905
            width = max(int(torch.ceil(box[2] - box[0])), 1)
            height = max(int(torch.ceil(box[3] - box[1])), 1)
            full = F.interpolate(maps[None], size=(height, width), mode="bicubic")[0]
            peak = full.flatten(1).argmax(dim=1)
            people.append(torch.stack([box[0] + peak % width, box[1] + peak // width], dim=1))
        return torch.stack(people)


def build() -> torch.nn.Module:
    return HeatmapDecoder().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(lo, hi):
        return torch.randn(3, 4, 8, 8, generator=g), random_boxes(g, 3, 64.0, lo, hi)

    # typical, other typical sizes, large boxes, boxes below one pixel
    return [sample(10.0, 30.0), sample(10.0, 30.0), sample(45.0, 60.0), sample(0.1, 0.9)]
