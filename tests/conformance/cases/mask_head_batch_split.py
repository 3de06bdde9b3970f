"""A mask head runs once on the detections of a two-image batch, and its output
is split back per image using Python detection counts."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.ops import roi_align


class SharedMaskHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.upsample = nn.ConvTranspose2d(4, 1, 2, stride=2)

    def forward(self, features, boxes, scores):
        detections = [b[s > 0.5] for b, s in zip(boxes, scores)]  # noqa: B905
        counts = [len(d) for d in detections]
        pooled = roi_align(features, detections, 4, spatial_scale=0.16, sampling_ratio=2)
        first, second = self.upsample(pooled).sigmoid().split(counts)
        return first, second


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return SharedMaskHead().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(*counts):
        scores = torch.stack([0.1 + 0.8 * (torch.randperm(10, generator=g) < c) for c in counts])
        boxes = torch.stack([random_boxes(g, 10), random_boxes(g, 10)])
        return torch.randn(2, 4, 16, 16, generator=g), boxes, scores

    # typical, same total shared differently, one empty image, both empty, all kept
    return [sample(3, 5), sample(6, 2), sample(0, 4), sample(0, 0), sample(10, 10)]
