"""An early return for no points builds its indices as int32, where the main path gives int64."""

import torch

ANY_DTYPE = True


class Model(torch.nn.Module):
    def forward(self, a, b):
        a, b = a[a[:, 0] > 0.5], b[b[:, 0] > 0.5]
        if a.shape[0] == 0 or b.shape[0] == 0:
            return a.new_full(a.shape[:1], -1, dtype=torch.int32)
        return (a @ b.T).argmax(1)


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(20, 4, generator=g), torch.rand(20, 4, generator=g) * s) for s in (1, 1, 0.1)]
