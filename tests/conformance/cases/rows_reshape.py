"""Kept poses are flattened instance-major, joint-major and coordinate-major, so the
data-dependent dim is merged on both sides of a fixed one and then read by position."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class PoseSerialiser(nn.Module):
    def forward(self, poses, scores):
        kept = poses[scores > 0.5]
        by_instance = kept.reshape(-1, 2)
        by_joint = kept.transpose(0, 1).reshape(-1, 2)
        planar = torch.stack([by_instance[:, 0], by_instance[:, 1]]).flatten()
        return by_instance, by_joint, planar, by_joint[:5], planar.view(-1, 3)


def build() -> torch.nn.Module:
    return PoseSerialiser().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return 1.0 + torch.rand(8, 3, 2, generator=g), scores_passing(g, 8, count)

    # typical, nothing, one, everything, all but one
    return [sample(3), sample(0), sample(1), sample(8), sample(7)]
