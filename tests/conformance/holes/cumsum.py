"""A vocoder's sine source, exported on an unvoiced frame. torch adds up in float64; the file ends in opposite phase."""

import torch


def model(f0):
    return torch.sin(2 * torch.pi * torch.cumsum(f0 / 16000, 0))


def build():
    return model


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.zeros(48000), torch.full((48000,), 220.0)]]
