"""Depth to points through the inverse of the camera matrix, which is an
input; pixels with no depth are dropped."""

import torch
from torch import nn


class Unproject(nn.Module):
    def forward(self, depth, camera):
        v, u = torch.meshgrid(torch.arange(4.0), torch.arange(5.0), indexing="ij")
        rays = torch.stack([u, v, torch.ones_like(u)], -1) @ torch.linalg.inv(camera).T
        return (rays * depth[..., None])[depth > 0]


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Unproject().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(shift, focal):
        return torch.randn(4, 5, generator=g) + shift, torch.tensor([[focal, 0.1, 2], [0, focal, 1.5], [0, 0, 1]])

    # typical, no depth, all valid, another lens
    return [sample(0, 4.0), sample(-9, 4.0), sample(9, 4.0), sample(0, 40.0)]
