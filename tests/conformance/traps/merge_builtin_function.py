"""Two C functions (also partials, bound tensor methods, itertools objects) count as equal state."""

import torch
from conformance.traps._inputs import both_sides_of_two_branches


def build():
    def model(x):
        activation = torch.relu if x[0] > 0 else torch.tanh
        if x[1] > 0:
            x = activation(x)
        return x

    return model


samples = both_sides_of_two_branches
