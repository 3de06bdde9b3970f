"""Mutual nearest neighbours between two filtered keypoint sets whose similarities are all
negative, so a zero descriptor would be every point's best match."""

import torch
import torch.nn.functional as F
from conformance.cases._inputs import scores_passing
from torch import nn


class MutualNearest(nn.Module):
    def forward(self, descriptors0, scores0, descriptors1, scores1):
        index0, index1 = torch.where(scores0 > 0.5)[0], torch.where(scores1 > 0.5)[0]
        if len(index0) == 0 or len(index1) == 0:
            return index0.new_zeros(0, 2), scores0.new_zeros(0), torch.full_like(index0, -1)
        a, b = F.normalize(descriptors0[index0], dim=1), F.normalize(descriptors1[index1], dim=1)
        similarity = a @ b.T
        best, forward = similarity.max(dim=1)
        backward = similarity.argmax(dim=0)
        mutual = backward[forward] == torch.arange(len(index0))
        pairs = torch.stack([index0[mutual], index1[forward[mutual]]], dim=1)
        return pairs, best[mutual], torch.where(mutual, forward, -1)


def build() -> torch.nn.Module:
    return MutualNearest().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(n, m):
        first = 0.05 + torch.rand(10, 6, generator=g) ** 3
        second = -0.05 - torch.rand(12, 6, generator=g) ** 3
        return first, scores_passing(g, 10, n), second, scores_passing(g, 12, m)

    # typical, first image empty, second image empty, one each, everything
    return [sample(6, 7), sample(0, 5), sample(4, 0), sample(1, 1), sample(10, 12)]
