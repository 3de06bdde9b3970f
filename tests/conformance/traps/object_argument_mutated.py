"""A cache argument that the step appends to is not reset between the export's runs."""

import torch


class Cache:
    def __init__(self):
        self.keys = torch.ones(3, 4)


class Step(torch.nn.Module):
    def forward(self, key, cache):
        cache.keys = torch.cat([cache.keys, key])
        return cache.keys.sum(0)


def build():
    return Step()


def samples():
    return [(torch.full((1, 4), 2.0), Cache())]
