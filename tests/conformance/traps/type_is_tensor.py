"""type(x) == torch.Tensor is false for the stand-in, so the guarded code is dropped."""

import torch
from conformance.traps._inputs import rows_of_four


def build():
    def model(x):
        if type(x) == torch.Tensor:  # noqa: E721
            x = x.clamp(max=3)
        return x * 2

    return model


samples = rows_of_four
