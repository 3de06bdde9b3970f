"""The rotation between matched points, from the SVD of a 3x3 covariance."""

import torch
from torch import nn


class RigidAlign(nn.Module):
    def forward(self, source, target, confidence):
        source, target = source[confidence > 0.3], target[confidence > 0.3]
        u, _, vh = torch.linalg.svd((target - target.mean(0)).T @ (source - source.mean(0)))
        if torch.det(u @ vh) < 0:
            u = u * torch.tensor([1.0, 1.0, -1.0])
        return u @ vh


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return RigidAlign().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(mirror, shift):
        source = torch.randn(16, 3, generator=g) * torch.tensor([3.0, 2.0, 1.0])
        target = source.roll(1, 1) * mirror + 0.05 * torch.randn(16, 3, generator=g)
        return source, target, torch.rand(16, generator=g) + shift

    # typical, mirrored, all matches, few matches
    return [sample(1, 0), sample(-1, 0), sample(1, 1), sample(1, -0.2)]
