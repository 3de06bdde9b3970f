"""NMS on coarsely quantised scores, so many overlapping boxes tie
and the tie-break decides which of them survive."""

import torch
from conformance.cases._inputs import disjoint_boxes, random_boxes
from torch import nn
from torchvision.ops import nms


class QuantisedNMS(nn.Module):
    def forward(self, boxes, scores):
        scores = torch.round(scores * 8) / 8
        keep = nms(boxes, scores, 0.3)
        return keep, scores[keep]


def build() -> torch.nn.Module:
    return QuantisedNMS().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)
    step = torch.arange(64.0)[:, None] * torch.tensor([3.0, 0, 3, 0])
    chain = step + torch.tensor([0.0, 0, 10, 10])
    return [
        (random_boxes(g, 64), torch.rand(64, generator=g)),  # typical
        (random_boxes(g, 64), torch.ones(64)),  # every score equal
        (random_boxes(g, 1).repeat(64, 1), torch.ones(64)),  # identical boxes and scores
        (disjoint_boxes(64), torch.full((64,), 0.5)),  # all kept, only the order is at stake
        (chain, torch.full((64,), 0.5)),  # each box overlaps its neighbours: a long chain
        (random_boxes(g, 64), torch.zeros(64)),  # every score zero
    ]
