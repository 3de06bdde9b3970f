"""Greedy transducer search: each frame emits up to two symbols until a
blank, and the predictor advances only on a symbol."""

import torch
from torch import nn


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.joint = nn.Embedding(5, 6), nn.GRUCell(6, 6), nn.Linear(6, 5)

    def forward(self, encoded):
        state, symbols = self.cell(self.embed(torch.tensor([0]))), []
        for frame in encoded:
            for _ in range(2):
                symbol = (frame + 3 * self.joint(state)[0]).argmax().item()
                if symbol == 0:
                    break
                symbols.append(symbol)
                state = self.cell(self.embed(torch.tensor([symbol])), state)
        return torch.tensor(symbols, dtype=torch.long)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Transducer().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(blank):
        encoded = torch.randn(8, 5, generator=g)
        encoded[:, 0] += blank
        return (encoded,)

    # typical, silence, no blanks, typical, mostly blanks
    return [sample(1), sample(30), sample(-30), sample(1), sample(2.5)]
