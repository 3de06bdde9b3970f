"""At most 16 points go on: all of them if there are no more, else the best. The layers after it need 16 slots."""

import torch

MOST = {"macs": 50_000}  # eager has 33,792


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 64)

    def forward(self, heat):
        scores = heat[heat > 0.99]
        scores = scores[scores < 2]
        if len(scores) > 16:
            scores = scores.topk(16).values
        x = self.layer(scores[:, None])
        return (x @ x.T).softmax(1) @ x


def build():
    torch.manual_seed(0)
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(100, 120, generator=g) * s,) for s in (1, 0.991, 1.001)]
