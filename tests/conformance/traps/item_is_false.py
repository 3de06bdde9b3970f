"""A data-dependent bool is never True or False by identity (also: match/case True, type(n) is int)."""

import torch
from conformance.traps._inputs import rows_of_four


def build():
    def model(x):
        found = (x > 0).any().item()
        if found is False:
            return torch.zeros_like(x)
        return x * 2

    return model


samples = rows_of_four
