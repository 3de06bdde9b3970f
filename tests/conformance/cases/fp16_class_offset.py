"""Half-precision boxes are shifted by class index before NMS; with high class ids
the shift loses precision and then overflows, already in eager mode."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.ops import nms

MAY_REFUSE = True


class HalfPrecisionNMS(nn.Module):
    def forward(self, boxes, scores, labels):
        shift = labels.to(boxes.dtype) * (boxes.max() + 1)
        shifted = boxes + shift[:, None]
        # The CPU kernel has no half support, so cast at the last moment.
        keep = nms(shifted.float(), scores.float(), 0.5)
        return boxes[keep], labels[keep]


def build() -> torch.nn.Module:
    return HalfPrecisionNMS().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(canvas, first_label):
        objects = random_boxes(g, 8, canvas, 30.0, 60.0)
        boxes = objects.repeat(5, 1) + 3 * torch.rand(40, 4, generator=g)
        scores = (torch.randperm(40, generator=g) + 1) / 41
        return boxes.half(), scores.half(), first_label + torch.arange(40) % 2

    # small shift, coarse rounding, very coarse rounding, overflow to inf
    return [sample(200.0, 0), sample(640.0, 20), sample(800.0, 70), sample(1920.0, 78)]
