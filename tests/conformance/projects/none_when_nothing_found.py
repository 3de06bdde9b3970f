"""A detector that answers None for a frame with no object. The commonest frame in service is flagged."""

import torch


class Model(torch.nn.Module):
    def forward(self, rows):
        found = rows[rows[:, 4] > 0.8]
        return [found if found.size(0) else None]


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(40, 5, generator=g) * s,) for s in (1, 1, 0.5)]
