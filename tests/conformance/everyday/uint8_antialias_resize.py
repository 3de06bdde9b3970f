"""Antialiased resize of uint8, as torchvision's v2.Resize and transformers' processors do. Off by one level."""

import torch


class Shrink(torch.nn.Module):
    def forward(self, frame):
        return torch.nn.functional.interpolate(frame.permute(2, 0, 1)[None], (36, 54), mode="bilinear", antialias=True)


def build():
    return Shrink()


def samples():
    torch.manual_seed(0)
    return [(torch.randint(0, 256, (100, 150, 3), dtype=torch.uint8),) for _ in range(2)]
