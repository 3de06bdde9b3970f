"""Autoregressive greedy decoding that stops at the end token,
so the step count and the output length depend on the data."""

import torch
from torch import nn


class GreedyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 8)
        self.cell = nn.Linear(16, 8)
        self.readout = nn.Linear(8, 6)

    def forward(self, context):
        token, state, emitted = torch.ones(1, dtype=torch.long), torch.zeros(1, 8), []
        while len(emitted) < 8:
            state = self.cell(torch.cat([self.embed(token), state], dim=1)).tanh()
            token = (self.readout(state) + context[len(emitted)]).argmax(dim=1)
            emitted.append(token)
            if token.item() == 0:
                break
        return torch.cat(emitted)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return GreedyDecoder().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(stop_at):
        context = torch.randn(8, 6, generator=g)
        context[:, 0] = torch.where(torch.arange(8) == stop_at, 20.0, -20.0)
        return (context,)

    # typical, stops at once, never stops, stops late
    return [sample(3), sample(0), sample(-1), sample(6)]
