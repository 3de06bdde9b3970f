"""Candidates of three pyramid levels are concatenated for one shared head and split
back by their lengths; a top-k reports positions in the concatenated list."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class PyramidHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, fine, middle, coarse):
        pieces = [level[level[:, 0] > 0.5] for level in (fine, middle, coarse)]
        quality = self.head(torch.cat(pieces)).squeeze(1)
        best = quality.topk(min(4, quality.shape[0])).indices
        return list(quality.split([len(piece) for piece in pieces])), best, quality[1::2]


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return PyramidHead().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def level(n, count):
        return torch.cat([scores_passing(g, n, count)[:, None], torch.randn(n, 3, generator=g)], dim=1)

    def sample(fine, middle, coarse):
        return level(10, fine), level(6, middle), level(4, coarse)

    return [
        sample(3, 4, 2),  # typical
        sample(0, 0, 0),  # nothing
        sample(0, 0, 1),  # one, in the last level
        sample(10, 6, 4),  # everything
        sample(2, 0, 3),  # empty middle level
    ]
