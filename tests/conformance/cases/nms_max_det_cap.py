"""Threshold and NMS, then cut the result to a maximum number of detections
only when there are too many."""

import torch
from conformance.cases._inputs import disjoint_boxes, random_boxes
from torch import nn
from torchvision.ops import nms


class CappedNMS(nn.Module):
    def forward(self, boxes, scores):
        candidates = torch.nonzero(scores > 0.6).squeeze(1)
        keep = candidates[nms(boxes[candidates], scores[candidates], 0.5)]
        if keep.shape[0] > 20:
            keep = keep[:20]
        return torch.cat([boxes[keep], scores[keep, None]], dim=1)


def build() -> torch.nn.Module:
    return CappedNMS().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def scores(lo, hi):
        return lo + (hi - lo) * torch.rand(80, generator=g)

    return [
        (random_boxes(g, 80), scores(0.0, 0.7)),  # typical, below the cap
        (random_boxes(g, 80), scores(0.0, 0.5)),  # nothing kept
        (disjoint_boxes(80), scores(0.7, 1.0)),  # far above the cap
        (random_boxes(g, 1).repeat(80, 1), scores(0.7, 1.0)),  # one survivor
    ]
