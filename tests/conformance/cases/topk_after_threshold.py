"""topk after a score threshold, with k = min(limit, number of survivors) worked out in Python."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn


class BestCandidates(nn.Module):
    def forward(self, boxes, scores):
        passed = scores > 0.5
        boxes, scores = boxes[passed], scores[passed]
        scores, order = scores.topk(min(10, scores.size(0)))
        return boxes[order], scores


def build() -> torch.nn.Module:
    return BestCandidates().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        high = torch.randperm(50, generator=g) < count
        return random_boxes(g, 50), 0.4 * torch.rand(50, generator=g) + 0.55 * high

    # more than k, fewer than k, none, all, exactly k
    return [sample(24), sample(3), sample(0), sample(50), sample(10)]
