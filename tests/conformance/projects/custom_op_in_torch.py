"""Points pooled into grid cells by an operator of torch.library whose kernel is plain torch."""

import torch
from torch import nn


@torch.library.custom_op("cells::pool", mutates_args=())
def pool(features: torch.Tensor, cell: torch.Tensor, cells: int) -> torch.Tensor:
    inside = (cell >= 0) & (cell < cells)
    return features.new_zeros(cells, features.shape[1]).index_add(0, cell[inside], features[inside])


@pool.register_fake
def _(features, cell, cells):
    return features.new_empty(cells, features.shape[1])


class Grid(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, points):
        return self.head(pool(self.encode(points).relu(), (points[:, 0] * 8).floor().long(), 8))


def build():
    torch.manual_seed(0)
    return Grid().eval()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(30, 3, generator=g) * a + b,) for a, b in ((1.4, -0.2), (1, 0), (1, 2), (0.1, 0.5))]
