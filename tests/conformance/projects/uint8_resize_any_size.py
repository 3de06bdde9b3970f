"""A uint8 photo of any size is resized by torchvision, as image processors do."""

import torch
from torchvision.transforms.v2 import functional as T

OPTIONS = {"input_names": ["photo"], "dynamic_axes": {"photo": {1: "h", 2: "w"}}, "capacity": {"h": 96, "w": 96}}


class Model(torch.nn.Module):
    def forward(self, photo):
        return T.resize(photo, [32, 32]).float() / 255


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [
        (torch.randint(0, 256, (3, h, w), generator=g, dtype=torch.uint8),) for h, w in ((60, 80), (96, 50), (70, 70))
    ]
