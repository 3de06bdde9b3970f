"""Class-aware NMS on boxes that were never clipped or validated:
negative coordinates, swapped corners and zero area."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.ops import batched_nms


class RawBoxNMS(nn.Module):
    def forward(self, boxes, scores, labels):
        return batched_nms(boxes, scores, labels, 0.4)


def build() -> torch.nn.Module:
    return RawBoxNMS().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(boxes):
        return boxes, torch.rand(40, generator=g), torch.arange(40) % 2

    flat = random_boxes(g, 4).repeat(10, 1)
    flat[:, 2] = flat[:, 0]
    return [
        sample(random_boxes(g, 40)),  # typical
        sample(random_boxes(g, 40) - 50),  # straddling the origin
        sample(random_boxes(g, 40, 60.0)[:, [2, 3, 0, 1]]),  # corners swapped
        sample(flat),  # duplicates with zero width
    ]
