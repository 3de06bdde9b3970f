"""Point-cloud pillar pooling: crop to range, group points with torch.unique,
and average the points of each occupied cell."""

import torch
from torch import nn


class PillarMean(nn.Module):
    def forward(self, points):
        points = points[((points[:, :2] >= 0) & (points[:, :2] < 8)).all(dim=1)]
        cell = points[:, 0].long() * 8 + points[:, 1].long()
        occupied, owner, count = torch.unique(cell, return_inverse=True, return_counts=True)
        total = points.new_zeros(occupied.shape[0], 4)
        total.scatter_add_(0, owner[:, None].expand(-1, 4), points)
        return occupied, total / count[:, None]


def build() -> torch.nn.Module:
    return PillarMean().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def noise():
        return torch.rand(64, 4, generator=g)

    spread = 0.9 * noise()
    cells = torch.randperm(64, generator=g)
    spread[:, 0] += cells // 8
    spread[:, 1] += cells % 8
    # typical, all out of range, one point in every cell, all in one cell
    return [(10 * noise() - 1,), (noise() + 20,), (spread,), (3 + 0.9 * noise(),)]
