"""A NumPy copy of the input is kept for drawing. No output depends on it."""

import types

import torch


class Model(torch.nn.Module):
    def forward(self, photo):
        result = types.SimpleNamespace(preview=(photo * 255).byte().numpy(), bright=photo[photo > 0.9])
        return result.bright


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(3, 8, 8, generator=g),) for _ in range(3)]
