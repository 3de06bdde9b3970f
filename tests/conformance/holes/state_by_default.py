"""A running average, exported with default options."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.average = torch.zeros(4)

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x
        return self.average


def build():
    torch.manual_seed(0)
    return Model().eval()


def samples():
    torch.manual_seed(1)
    return [(x,) for x in torch.randn(14, 4)]
