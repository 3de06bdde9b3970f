"""Pillars onto a bird's-eye canvas: the batch size is read from the
coordinates, and each frame's pillars are picked by a mask."""

import torch
from torch import nn


class PillarCanvas(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(4, 5)
        self.head = nn.Conv2d(5, 2, 3, padding=1)

    def forward(self, points, counts, coords):
        real = torch.arange(points.shape[1]) < counts[:, None]
        features = (self.encode(points).relu() * real[..., None]).max(dim=1)[0]
        frames = []
        for frame in range(coords[:, 0].max().int().item() + 1):
            own = coords[:, 0] == frame
            canvas = features.new_zeros(5, 36)
            canvas[:, (coords[own, 1] * 6 + coords[own, 2]).long()] = features[own].t()
            frames.append(canvas.view(5, 6, 6))
        return self.head(torch.stack(frames))


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return PillarCanvas().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(frame):
        cells = torch.randperm(36, generator=g)[:12]
        coords = torch.stack([torch.tensor(frame), cells // 6, cells % 6], 1).int()
        return torch.randn(12, 3, 4, generator=g), torch.randint(1, 4, (12,), generator=g), coords

    # one frame, another, two frames, an empty first frame
    return [sample([0] * 12), sample([0] * 12), sample([0] * 5 + [1] * 7), sample([1] * 12)]
