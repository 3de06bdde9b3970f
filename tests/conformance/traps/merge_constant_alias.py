"""Whether two constant tensors are one object is not compared."""

import torch
from conformance.traps._inputs import both_sides_of_two_branches


def build():
    def model(x):
        total = torch.zeros(6)
        target = total if x[0] > 0 else total.clone()
        if x[1] > 0:
            target += x
        return total + x

    return model


samples = both_sides_of_two_branches
