"""Where a scale leaves a varying axis at its size, torch copies it. The file resamples."""

import torch
import torch.nn.functional as F

OPTIONS = {"dynamic_axes": {"x": {2: "h", 3: "w"}}, "capacity": {"h": 128, "w": 128}}


def model(x):
    return F.interpolate(F.avg_pool2d(x, 8), scale_factor=1.25, mode="bilinear")


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.rand(1, 1, *size) for size in ((96, 96), (24, 96))]]
