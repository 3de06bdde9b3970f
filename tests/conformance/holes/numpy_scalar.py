"""A count times a float32 ratio from NumPy: eager gets 7.0, the file 6.9999999."""

import numpy
import torch

RATIOS = numpy.array([0.7, 0.5], dtype="float32")


def model(x):
    kept = x[x > 0]
    return kept.sort(descending=True).values[: int(len(kept) * RATIOS[0])]


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.cat([torch.rand(n) + 0.1, -torch.rand(20 - n)]) for n in (5, 10, 20)]]
