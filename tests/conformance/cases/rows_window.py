"""Silence is dropped before two biased convolutions, the second one strided; each must
see zeros past the last real frame. Eager cannot convolve an empty sequence."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class SpeechEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(3, 4, 3, padding=1),
            nn.Tanh(),
            nn.Conv1d(4, 2, 5, stride=2, padding=2),
        )

    def forward(self, frames, activity):
        encoded = self.encoder(frames[activity > 0.5].T[None])[0]
        return encoded, encoded.mean(dim=1)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return SpeechEncoder().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return 1.0 + torch.randn(16, 3, generator=g), scores_passing(g, 16, count)

    # typical, one, everything, even count, all but one
    return [sample(7), sample(1), sample(16), sample(4), sample(15)]
