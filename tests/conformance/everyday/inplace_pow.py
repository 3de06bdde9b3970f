"""`x.pow_(-0.5)`, which every GCNConv runs. Refused with a message about 'Traced'."""

import torch


class Root(torch.nn.Module):
    def forward(self, x):
        return (x + 1).pow_(-0.5)


def build():
    return Root()


def samples():
    return [(torch.arange(5.0),)]
