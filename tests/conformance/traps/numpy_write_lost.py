""".numpy() of a traced constant is a copy, so a write through it is lost."""

import torch
from conformance.traps._inputs import rows_of_four

MAY_DECLINE = True


def build():
    def model(x):
        bias = torch.zeros_like(x)
        if x[0] < 0:
            bias.numpy()[1] = 5
        return x + bias

    return model


samples = rows_of_four
