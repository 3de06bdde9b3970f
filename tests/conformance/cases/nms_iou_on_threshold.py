"""NMS on whole-pixel boxes whose IoU lands exactly on the threshold,
where > versus >= and float32 versus float64 rounding change the result."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.ops import nms


class TwoThresholds(nn.Module):
    def forward(self, boxes, scores):
        # 0.5 is exact in binary floating point and 0.2 is not.
        return nms(boxes, scores, 0.5), nms(boxes, scores, 0.2)


def build() -> torch.nn.Module:
    return TwoThresholds().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def pairs(inner_width):
        """Eight far-apart pairs, each with IoU = inner_width / 10."""
        pair = torch.tensor([[0.0, 0, 10, 10], [0, 0, inner_width, 10]])
        return (pair + 20.0 * torch.arange(8)[:, None, None]).reshape(16, 4)

    layouts = [random_boxes(g, 16, 70.0).round(), pairs(5), pairs(2), pairs(6), pairs(1)]
    return [(boxes, torch.rand(16, generator=g)) for boxes in layouts]
