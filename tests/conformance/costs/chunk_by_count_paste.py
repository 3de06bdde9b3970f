"""Rows are split into as many chunks as there are rows, and each paints a window of its own canvas."""

import torch

MOST = {"nodes": 1500}


class Model(torch.nn.Module):
    def forward(self, boxes, scores):
        boxes = boxes[scores > 0.5]
        n = len(boxes)
        canvas = torch.zeros(n, 32, 32)
        if n == 0:
            return canvas
        for rows in torch.chunk(torch.arange(n), n):
            left, top = boxes[rows].min(0).values[:2]
            right, bottom = boxes[rows].max(0).values[2:]
            ramp = torch.arange(top, bottom)[:, None] + torch.arange(left, right)[None]
            canvas[rows, top:bottom, left:right] = ramp[None].float()
        return canvas


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    out = []
    for _ in range(3):
        corner = torch.randint(0, 15, (10, 2), generator=g)
        out.append(
            (torch.cat([corner, corner + torch.randint(2, 15, (10, 2), generator=g)], 1), torch.rand(10, generator=g))
        )
    return out
