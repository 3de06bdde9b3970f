"""view() of a transposed list works on one row, and raises on more."""

import torch

MAY_DECLINE = True


def model(x):
    return x[x[:, 0] > 0].t().view(-1)


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.tensor([[1.0, 1], [-1, 1], [-1, 0]]), torch.rand(3, 2) + 0.1]]
