"""With exactly one hit, `nonzero().squeeze()` drops the axis, so the mean runs over another one.
A captured graph keeps the axis and asserts nothing."""

import torch
from torch import nn

MAY_FLAG = (1,)


class Centre(nn.Module):
    def forward(self, points, scores):
        hits = (scores > 0.5).nonzero().squeeze()
        return points - points[hits].mean(0)


def build() -> torch.nn.Module:
    return Centre().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)
    return [
        (torch.randn(8, 3, generator=g), (torch.randperm(8, generator=g) < count).float()) for count in (4, 1, 2, 8)
    ]
