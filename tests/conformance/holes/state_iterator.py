"""A tracker takes new ids from itertools.count."""

import itertools

import torch
from torch import nn

OPTIONS = {"stateful": True}
MAY_DECLINE = True


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids = itertools.count(1)

    def forward(self, x):
        return torch.tensor(next(self.ids) if x.max() > 3 else 0)


def build():
    torch.manual_seed(0)
    return Model().eval()


def samples():
    torch.manual_seed(1)
    return [
        (x,)
        for x in [torch.zeros(4), torch.full((4,), 5.0), torch.zeros(4), torch.full((4,), 6.0), torch.full((4,), 7.0)]
    ]
