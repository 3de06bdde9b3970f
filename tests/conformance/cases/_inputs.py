"""Boxes and scores that several cases draw."""

import torch


def random_boxes(g, n, canvas=100.0, lo=10.0, hi=40.0):
    corner = torch.rand(n, 2, generator=g) * (canvas - hi)
    size = lo + torch.rand(n, 2, generator=g) * (hi - lo)
    return torch.cat([corner, corner + size], dim=1)


def disjoint_boxes(n, step=10.0):
    side = int(n**0.5) + 1
    i = torch.arange(n)
    corner = torch.stack([i % side, i // side], dim=1) * step
    return torch.cat([corner, corner + 0.8 * step], dim=1)


def scores_passing(g, n, count):
    """Distinct scores, exactly `count` of them above 0.5, at random positions."""
    high = torch.randperm(n, generator=g) < count
    spread = (torch.randperm(n, generator=g) + 0.5 * torch.rand(n, generator=g)) / n
    return 0.05 + 0.4 * spread + 0.5 * high
