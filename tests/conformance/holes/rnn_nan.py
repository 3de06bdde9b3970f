"""A missing value reaches an LSTM: eager gives NaN, the file plausible numbers."""

import torch
from torch import nn

MAY_DECLINE = True


def build():
    torch.manual_seed(0)
    return nn.LSTM(4, 4).eval()


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(6, 1, 4), torch.randn(6, 1, 4).index_fill(0, torch.tensor([2]), torch.nan)]]
