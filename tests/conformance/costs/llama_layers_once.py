"""A 3-layer Llama with a cache and a varying number of new tokens: each layer is in the file once."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

OPTIONS = {"stateful": True, "dynamic_axes": {"ids": {1: "t"}}, "capacity": {"t": 8, "state": 64}}
MOST = {"macs": 400_000}  # each layer once, at both capacities, has about 300,000


class M(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = None
        self.net = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=50,
                hidden_size=32,
                intermediate_size=48,
                num_hidden_layers=3,
                num_attention_heads=4,
                num_key_value_heads=2,
            )
        )

    def forward(self, ids):
        r = self.net(ids, past_key_values=self.cache, use_cache=True)
        self.cache = r.past_key_values
        return r.logits[:, -1]


def build():
    torch.manual_seed(0)
    return M().eval()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.randint(1, 50, (1, n), generator=g),) for n in (5, 1, 1, 3)]
