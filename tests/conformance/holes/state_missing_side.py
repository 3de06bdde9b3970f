"""The only write to the state is on a side that is not in the graph. That call is flagged; the later ones are not."""

import numpy
import torch
from torch import nn

OPTIONS = {"stateful": True}
MAY_DECLINE = True


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.zeros(4)

    def forward(self, x):
        if (x - self.offset).abs().max() > 10:  # calibrate anew
            self.offset = torch.from_numpy(numpy.full(4, numpy.median(x.numpy()), "float32"))
        return x - self.offset


def build():
    torch.manual_seed(0)
    return Model().eval()


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(4), torch.randn(4) + 12, torch.randn(4) + 6, torch.randn(4) + 6]]
