"""Grow a region until nothing changes (hysteresis, flood fill)."""

import torch


class Grow(torch.nn.Module):
    def forward(self, x):
        weak, now = (x > 0.5).float(), (x > 0.95).float()
        before = torch.zeros_like(now)
        while (now != before).any():
            before, now = now, torch.max_pool2d(now, 3, 1, 1) * weak
        return now


def build():
    return Grow()


def samples():
    torch.manual_seed(0)
    return [(torch.rand(1, 1, 12, 12),) for _ in range(3)]
