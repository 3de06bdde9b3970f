"""A table of positions is cached by the feature map's size, behind a wrapper that passes keyword arguments on."""

import functools

import torch

OPTIONS = {"input_names": ["x"], "dynamic_axes": {"x": {1: "h", 2: "w"}}, "capacity": {"h": 24, "w": 24}}


def remembered(function):
    cached = functools.lru_cache(maxsize=1)(function)
    return lambda *args, **kwargs: cached(*args, **kwargs)


@remembered
def positions(shape, dtype):
    return torch.arange(shape[1], dtype=dtype)[:, None] + torch.arange(shape[2], dtype=dtype)


class Model(torch.nn.Module):
    def forward(self, x):
        return (x + positions(shape=x.shape, dtype=x.dtype)).amax((1, 2))


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(3, h, w, generator=g),) for h, w in ((10, 20), (24, 7), (9, 9))]
