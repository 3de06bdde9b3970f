"""str() and f-strings of a data-dependent number give a placeholder, so the lookup always misses."""

import torch
from conformance.traps._inputs import rows_of_four
from torch import nn

MAY_DECLINE = True


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleDict({"1": nn.Linear(4, 4), "2": nn.Linear(4, 4)})

    def forward(self, x):
        key = str(x.argmax().item())
        return self.adapters[key](x) if key in self.adapters else x


def build():
    torch.manual_seed(0)
    return Model()


samples = rows_of_four
