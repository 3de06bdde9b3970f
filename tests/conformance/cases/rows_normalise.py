"""Multiple-instance pooling: softmax and log_softmax run across the kept patches, with
strongly negative logits so that a padding row would take nearly all of the weight."""

import torch
import torch.nn.functional as F
from conformance.cases._inputs import scores_passing
from torch import nn


class BagPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 2)

    def forward(self, patches, tissue):
        bag = patches[tissue > 0.5]
        logits = self.gate(bag) - bag.square().sum(dim=1, keepdim=True)
        weights = logits.softmax(dim=0)
        entropy = -(weights * F.log_softmax(logits, dim=0)).sum(dim=0)
        return weights, entropy, (weights[:, :, None] * bag[:, None, :]).sum(dim=0)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return BagPooling().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return 1.0 + 0.5 * torch.rand(14, 6, generator=g), scores_passing(g, 14, count)

    # typical, nothing, one, everything, all but one
    return [sample(6), sample(0), sample(1), sample(14), sample(13)]
