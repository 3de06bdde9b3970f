"""The length limit is or-ed into a tensor of flags, as in transformers' generate. It ends within 4 turns."""

import torch


class Count(torch.nn.Module):
    def forward(self, x):
        alive, turn, finished = torch.ones(1, dtype=torch.long), 0, False
        while not finished:
            x, turn = x * 2, turn + 1
            alive = alive & ~(torch.full((1,), turn >= 4) | (x > 5))
            finished = alive.max() == 0
        return x


def build():
    return Count()


def samples():
    return [(torch.tensor([v]),) for v in (1.0, 0.1, 4.0)]
