"""The visible part of a trajectory is read from its end: last position, last three
positions and finite differences. Eager cannot take x[-1] of an empty selection."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class TrackTail(nn.Module):
    def forward(self, positions, visibility):
        seen = positions[visibility > 0.5]
        velocity = seen[1:] - seen[:-1]
        return {
            "last": seen[-1],
            "recent": seen[-3:],
            "velocity": velocity,
            "acceleration": torch.diff(velocity, dim=0),
            "path_length": velocity.norm(dim=1).sum(),
        }


def build() -> torch.nn.Module:
    return TrackTail().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return 10.0 + torch.randn(12, 2, generator=g).cumsum(dim=0), scores_passing(g, 12, count)

    # typical, one, everything, shorter than the tail, exactly the tail, none
    return [sample(7), sample(1), sample(12), sample(2), sample(3), sample(0)]
