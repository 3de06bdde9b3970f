"""torch's own TransformerEncoder, batch first, with a key padding mask,
and a mean over the real tokens."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, tokens):
        padding = tokens == 0
        hidden = self.encoder(self.embed(tokens), src_key_padding_mask=padding)
        return hidden.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True)


def build() -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Encoder().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(*lengths):
        return (torch.randint(1, 10, (2, 6), generator=g) * (torch.arange(6) < torch.tensor(lengths)[:, None]),)

    # typical, no padding, single tokens, both short
    return [sample(6, 3), sample(6, 6), sample(1, 1), sample(2, 4)]
