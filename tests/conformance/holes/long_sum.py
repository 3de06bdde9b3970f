"""InstanceNorm on a flat frame: eager gives 0, the file about 1."""

import torch
from torch import nn


def build():
    return nn.InstanceNorm2d(1)


def samples():
    torch.manual_seed(1)
    return [
        (x,)
        for x in [torch.rand(1, 1, 512, 512), torch.full((1, 1, 512, 512), 0.7), torch.full((1, 1, 512, 512), 114.3)]
    ]
