"""onnxruntime's tanh exceeds 1 between 8.2 and 9, so an angle becomes NaN."""

import torch

MAY_DECLINE = True


def model(x):
    return torch.asin(torch.tanh(x))


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(400) * 0.5, torch.linspace(-10, 10, 400)]]
