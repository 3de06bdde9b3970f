"""Speech synthesis length expansion: the frame count is the sum of predicted durations,
read with .item() and used as an arange size."""

import torch
from torch import nn

OPTIONS = {"capacity": 64}


class DurationExpander(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_mel = nn.Linear(8, 5)

    def forward(self, phonemes, log_durations):
        durations = log_durations.exp().round().clamp(max=6).long()
        ends = durations.cumsum(dim=0)
        frames = torch.arange(int(durations.sum().item()))[:, None]
        alignment = (frames >= ends - durations) & (frames < ends)
        return self.to_mel(alignment.float() @ phonemes)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return DurationExpander().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(mean):
        return torch.randn(7, 8, generator=g), mean + 0.3 * torch.randn(7, generator=g)

    # typical, longest possible, shorter, no frames at all
    return [sample(0.9), sample(4.0), sample(-0.3), sample(-6.0)]
