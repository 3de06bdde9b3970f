"""MultiScaleRoIAlign over a three-level pyramid: box size decides the level,
so every level gets a data-dependent (possibly zero) number of boxes."""

import torch
from conformance.cases._inputs import random_boxes
from torch import nn
from torchvision.ops import MultiScaleRoIAlign


class PyramidPooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = MultiScaleRoIAlign(["p2", "p3", "p4"], 3, 2, canonical_scale=64, canonical_level=4)

    def forward(self, p2, p3, p4, boxes):
        return self.pool({"p2": p2, "p3": p3, "p4": p4}, [boxes], [(128, 128)])


def build() -> torch.nn.Module:
    return PyramidPooler().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(boxes):
        return (*(torch.randn(1, 4, s, s, generator=g) for s in (32, 16, 8)), boxes)

    def sized(n, lo, hi):
        return random_boxes(g, n, 128.0, lo, hi)

    mixed = torch.cat([sized(4, 8, 28), sized(4, 36, 60), sized(4, 70, 110)])
    on_boundary = torch.tensor([[0.0, 0, 32, 32], [8, 8, 72, 72], [5, 5, 5, 5]]).repeat(4, 1)
    return [
        sample(mixed[torch.randperm(12, generator=g)]),  # typical
        sample(sized(12, 8, 28)),  # finest level only
        sample(sized(12, 70, 110)),  # coarsest level only
        sample(torch.cat([sized(11, 36, 60), sized(1, 8, 28)])),  # one box alone on a level
        sample(on_boundary),  # sizes exactly between levels, and zero area
    ]
