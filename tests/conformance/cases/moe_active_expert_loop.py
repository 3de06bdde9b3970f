"""Token-level top-2 mixture of experts whose Python loop runs over the nonzero
entries of the expert load and accumulates with index_add_."""

import torch
import torch.nn.functional as F
from torch import nn

MAY_REFUSE = True


class SparseFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens, router_logits):
        gates, picks = router_logits.softmax(dim=1).topk(2, dim=1)
        load = F.one_hot(picks, 4).sum(dim=(0, 1))
        mixed = torch.zeros_like(tokens)
        for e in load.nonzero().flatten().tolist():
            row, slot = torch.where(picks == e)
            mixed.index_add_(0, row, self.experts[e](tokens[row]) * gates[row, slot].unsqueeze(1))
        return mixed


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return SparseFeedForward().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(*bias):
        return torch.randn(10, 8, generator=g), torch.randn(10, 4, generator=g) + torch.tensor(bias)

    # last expert idle, all busy, first two only, last two only
    return [sample(0, 0, 0, -9), sample(0, 0, 0, 0), sample(9, 9, 0, 0), sample(0, 0, 9, 9)]
