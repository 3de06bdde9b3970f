"""A flow layer transforms only the values inside an interval, through boolean-mask
reads and writes, and asserts on a tensor along the way."""

import torch
from torch import nn


class BoundedWarp(nn.Module):
    def forward(self, x, params):
        inside = x.abs() <= 1.0
        y = torch.empty_like(x)
        y[~inside] = x[~inside]
        bend = params[inside].softmax(dim=-1)[:, 0]
        radicand = 1 - bend * x[inside] ** 2
        assert (radicand >= 0).all(), "negative radicand"
        y[inside] = x[inside] * radicand.sqrt()
        return y


def build() -> torch.nn.Module:
    return BoundedWarp().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def noise():
        return torch.rand(2, 12, generator=g)

    # mixed, all outside (the formula gives NaN there), all inside, exactly on the edge
    values = [4 * noise() - 2, 5 + noise(), noise() - 0.5, (noise() - 0.5).sign()]
    return [(x, torch.randn(2, 12, 3, generator=g)) for x in values]
