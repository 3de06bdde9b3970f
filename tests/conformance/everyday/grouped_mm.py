"""Experts as one grouped product, the default of every MoE in transformers 5."""

import torch


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weight = torch.nn.Linear(16, 4), torch.nn.Parameter(torch.randn(4, 16, 8))

    def forward(self, x):
        expert, order = self.router(x).argmax(1).sort(stable=True)
        ends = (expert[:, None] <= torch.arange(4)).sum(0).int()
        return torch.nn.functional.grouped_mm(x[order], self.weight, offs=ends)[order.argsort()]


def build():
    torch.manual_seed(0)
    return Experts().eval()


def samples():
    torch.manual_seed(1)
    return [(torch.randn(12, 16),) for _ in range(3)]
