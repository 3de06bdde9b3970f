"""Max pooling drops a NaN."""

import torch
import torch.nn.functional as F

MAY_DECLINE = True


def model(x):
    return F.max_pool2d(x, 2)


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.rand(1, 1, 6, 6), torch.randn(1, 1, 6, 6).log()]]
