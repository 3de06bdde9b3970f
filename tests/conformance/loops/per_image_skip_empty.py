"""A per-image loop that skips empty images, as Ultralytics' NMS does on a batch. Paths do not meet."""

import torch


class PerImage(torch.nn.Module):
    def forward(self, batch):
        out = [torch.zeros(0)] * len(batch)
        for i, x in enumerate(batch):
            x = x[x > 1]
            if not x.shape[0]:
                continue
            out[i] = x * 2
        return out


def build():
    return PerImage()


def samples():
    torch.manual_seed(0)
    return [(torch.randn(12, 4),) for _ in range(6)]
