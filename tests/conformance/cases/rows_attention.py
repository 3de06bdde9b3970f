"""Fixed queries attend to the memory tokens that survive pruning, through
nn.MultiheadAttention with biases, so padded keys and values are not zero."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class PrunedCrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(1, 3, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        nn.init.normal_(self.attention.in_proj_bias)

    def forward(self, memory, saliency):
        tokens = memory[saliency > 0.5].unsqueeze(0)
        attended, weights = self.attention(self.queries, tokens, tokens)
        return attended[0], weights[0]


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return PrunedCrossAttention().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return torch.randn(12, 8, generator=g), scores_passing(g, 12, count)

    # typical, nothing, one, everything, two
    return [sample(5), sample(0), sample(1), sample(12), sample(2)]
