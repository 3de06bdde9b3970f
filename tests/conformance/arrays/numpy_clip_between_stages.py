"""Boxes go through NumPy for a masked assignment, and come back."""

import torch


class Model(torch.nn.Module):
    def forward(self, rows):
        corners = (rows[rows[:, 4] > 0.5, :4] * 100).int().numpy()
        corners[corners > 63] = 63
        return torch.from_numpy(corners)


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(30, 5, generator=g),) for _ in range(3)]
