"""One module fills a window, and another reads it under another name."""

import collections

import torch
from torch import nn

OPTIONS = {"stateful": True}


class Smoother(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, x):
        return x if len(self.window) < 8 else torch.stack(list(self.window)).mean(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = collections.deque(maxlen=8)
        self.smooth = Smoother(self.frames)

    def forward(self, x):
        self.frames.append(x)
        return self.smooth(x)


def build():
    torch.manual_seed(0)
    return Model().eval()


def samples():
    torch.manual_seed(1)
    return [(x,) for x in torch.randn(14, 4)]
