"""Confident instance masks are resized to their boxes and pasted into the image.
The number of masks and each resize target depend on the data."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.models.detection.roi_heads import paste_masks_in_image


class MaskPaster(nn.Module):
    def forward(self, mask_logits, boxes, scores):
        keep = scores > 0.5
        return paste_masks_in_image(mask_logits[keep].sigmoid(), boxes[keep], (48, 48)), scores[keep]


def build() -> torch.nn.Module:
    return MaskPaster().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(boxes, scores):
        return torch.randn(6, 1, 14, 14, generator=g), boxes, scores

    def inside(lo=6.0, hi=24.0):
        return random_boxes(g, 6, 48.0, lo, hi)

    at_edges = torch.tensor([[0.0, 0, 48, 48], [0, 10, 9, 48], [30, 0, 48, 12]]).repeat(2, 1)
    return [
        sample(inside(), torch.tensor([0.9, 0.2, 0.8, 0.1, 0.7, 0.3])),  # typical
        sample(inside(), torch.zeros(6)),  # nothing kept
        sample(inside(), torch.ones(6)),  # everything kept
        sample(at_edges, torch.ones(6)),  # boxes touching the border
        sample(inside(0.1, 2.0), torch.ones(6)),  # boxes of about one pixel
    ]
