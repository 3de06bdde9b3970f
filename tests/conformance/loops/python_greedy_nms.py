"""Greedy suppression as a Python while loop over a shrinking index list, MONAI's style."""

import torch


class Greedy(torch.nn.Module):
    def forward(self, x):
        left, picked = torch.arange(len(x)), []
        while len(left) > 0:
            best = int(left[0].item())
            picked.append(best)
            left = left[(x[left] - x[best]).abs() > 0.05]
        return x[picked]


def build():
    return Greedy()


def samples():
    torch.manual_seed(0)
    return [(torch.rand(16),) for _ in range(3)]
