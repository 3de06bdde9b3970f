"""Image-level mixture of experts that skips an expert with `if mask.any()`
when no item in the batch is routed to it."""

import torch
from torch import nn


class RoutedConvs(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Conv2d(3, 4, 3, padding=1) for _ in range(3))

    def forward(self, images):
        weight, choice = images.mean(dim=(2, 3)).softmax(dim=1).max(dim=1)
        out = images.new_zeros(images.shape[0], 4, 6, 6)
        for index, expert in enumerate(self.experts):
            routed = choice == index
            if routed.any():
                out[routed] = expert(images[routed]) * weight[routed].view(-1, 1, 1, 1)
        return out


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return RoutedConvs().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(*routes):
        images = torch.randn(4, 3, 6, 6, generator=g)
        images[torch.arange(4), torch.tensor(routes)] += 2
        return (images,)

    # last expert idle, all used, only the last used, only the first used
    return [sample(0, 1, 1, 0), sample(2, 0, 1, 2), sample(2, 2, 2, 2), sample(0, 0, 0, 0)]
