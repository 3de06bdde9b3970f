"""An axis's capacity beyond the limit for one tensor must be refused."""

import torch

OPTIONS = {"dynamic_axes": {"x": {1: "t"}}, "capacity": {"t": 1000000000000}}
MAY_DECLINE = True


def model(x):
    return x.sum(1)


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(1, 4)]]
