"""The number of hits is used as a value: a divisor, the end of arange and linspace, a
fill value and the size of new tensors. Using the capacity instead changes them all."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class RankWeights(nn.Module):
    def forward(self, features, relevance):
        hits = features[relevance > 0.5]
        n = len(hits)
        decay = (n - torch.arange(n)) / max(n, 1)
        return {
            "centre": hits.sum(dim=0) / max(n, 1),
            "weighted": hits * decay[:, None] / (n + 1) ** 0.5,
            "progress": torch.linspace(0.0, 1.0, n),
            "labels": torch.zeros(n, dtype=torch.long),
            "total": torch.full((n,), n),
            "fraction": torch.tensor(hits.numel() / features.numel()),
        }


def build() -> torch.nn.Module:
    return RankWeights().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return torch.randn(12, 3, generator=g), scores_passing(g, 12, count)

    # typical, nothing, one, everything, two
    return [sample(5), sample(0), sample(1), sample(12), sample(2)]
