"""A TorchScript helper asks how many entries a filtered tensor has."""

import torch


@torch.jit.script
def mean_or_zero(kept: torch.Tensor):
    if kept.numel() == 0:
        return torch.zeros(1)
    return kept.mean().reshape(1)


class Model(torch.nn.Module):
    def forward(self, scores):
        return mean_or_zero(scores[scores > 0.5])


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(30, generator=g) * s,) for s in (1, 2, 0.1)]
