"""linspace over a varying size takes one path for all sizes."""

import torch

OPTIONS = {"dynamic_axes": {"x": {2: "h", 3: "w"}}, "capacity": {"h": 64, "w": 64}}
MOST = {"nodes": 150}


def model(x):
    return x + torch.linspace(-1, 1, x.shape[2])[:, None] + torch.linspace(-1, 1, x.shape[3])


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(1, 1, *size) for size in ((20, 20), (48, 64), (64, 33), (7, 9))]]
