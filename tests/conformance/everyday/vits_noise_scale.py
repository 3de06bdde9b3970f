"""A speech prior: frames are repeated by rounded durations, and noise is
added at a scale that is an input. The samples set it to 0, as parity tests do."""

import torch
from torch import nn


class Prior(nn.Module):
    def __init__(self):
        super().__init__()
        self.stats = nn.Linear(4, 6)

    def forward(self, text, durations, noise_scale):
        mean, log_std = self.stats(text).chunk(2, dim=-1)
        ends = durations.clamp(0, 3).ceil().cumsum(0)
        source = (torch.arange(15)[:, None] >= ends).sum(1)
        source = source[source < 5]
        mean, log_std = mean[source], log_std[source]
        return mean + torch.randn_like(mean) * log_std.exp() * noise_scale


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Prior().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)
    # typical, short, longest, nothing
    return [
        (torch.randn(5, 4, generator=g), torch.rand(5, generator=g) * a + b, torch.tensor(0.0))
        for a, b in ((3, 0), (0.9, 0), (1, 3), (0, 0))
    ]
