"""All the work is in torch, and the last line hands the result over as a NumPy array."""

import torch


class Model(torch.nn.Module):
    def forward(self, rows):
        return rows[rows[:, 4] > 0.5].cpu().numpy()


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(30, 5, generator=g),) for _ in range(3)]
