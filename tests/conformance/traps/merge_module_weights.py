"""Two layers that differ only in their parameters count as equal state."""

import torch
from conformance.traps._inputs import both_sides_of_two_branches

torch.manual_seed(0)
day, night = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)


def build():
    def model(x):
        head = day if x[0] > 0 else night
        if x[1] > 0:
            x = head(x)
        return x

    return model


samples = both_sides_of_two_branches
