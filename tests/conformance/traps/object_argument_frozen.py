"""Tensors inside a plain object (a KV cache) are frozen into the file: no warning, PASS, exact is true."""

import torch


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Step(torch.nn.Module):
    def forward(self, query, cache):
        return (query @ cache.keys.T).softmax(-1) @ cache.keys


def build():
    return Step()


def samples():
    torch.manual_seed(0)
    return [(torch.randn(1, 8), Cache(torch.randn(5, 8))) for _ in range(2)]
