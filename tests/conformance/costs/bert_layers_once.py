"""A 4-layer BERT with attention_mask and a varying length: each layer is in the file once."""

import torch
from transformers import BertConfig, BertModel

OPTIONS = {"dynamic_axes": {"ids": {1: "t"}, "mask": {1: "t"}}, "capacity": {"t": 16}}
MOST = {"macs": 650_000}  # eager has 590,848


class M(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = BertModel(
            BertConfig(vocab_size=50, hidden_size=32, num_hidden_layers=4, num_attention_heads=2, intermediate_size=64)
        )

    def forward(self, ids, mask):
        return self.net(ids, mask).last_hidden_state


def build():
    torch.manual_seed(0)
    return M().eval()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.randint(1, 50, (1, n), generator=g), torch.ones(1, n, dtype=torch.long)) for n in (7, 1, 16)]
