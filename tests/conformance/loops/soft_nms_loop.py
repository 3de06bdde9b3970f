"""Gaussian soft-NMS: take the best box, decay the scores of its neighbours,
drop those that fall under the floor, and go on while boxes remain."""

import torch
from torch import nn
from torchvision.ops import box_iou


class SoftNms(nn.Module):
    def forward(self, boxes, scores):
        kept_boxes, kept_scores = [], []
        while scores.numel() > 0:
            best = scores.argmax()
            kept_boxes.append(boxes[best])
            kept_scores.append(scores[best])
            iou = box_iou(boxes[best][None], boxes)[0]
            scores = scores * torch.exp(-(iou**2) / 0.5)
            alive = scores > 0.2
            alive[best] = False
            boxes, scores = boxes[alive], scores[alive]
        return torch.stack(kept_boxes), torch.stack(kept_scores)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return SoftNms().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(spread, top):
        corner = spread * torch.rand(12, 2, generator=g)
        return torch.cat([corner, corner + 10 + torch.rand(12, 2, generator=g)], 1), top * (
            0.3 + 0.7 * torch.rand(12, generator=g)
        )

    # typical, one pile, far apart, all under the floor
    return [sample(12, 1), sample(1, 1), sample(900, 1), sample(12, 0.1)]
