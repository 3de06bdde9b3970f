"""A NaN or an infinity inside a layer, where runtimes have ways of their own: the file follows eager, or flags."""

import pytest
import torch
from support import judge
from torch import nn
from torch.nn import functional as F
from torchvision.ops import roi_pool

KERNEL = torch.arange(16.0).view(2, 2, 2, 2) / 16 - 0.4
GRID = torch.linspace(-1.2, 1.2, 50).view(1, 5, 5, 2)
FOLLOWED = {
    "max pooling": lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 1)),
    "places of maxima": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "adaptive max pooling": lambda x: F.adaptive_max_pool2d(x, 4, return_indices=True),
    "roi_pool": lambda x: roi_pool(x, [torch.tensor([[0.0, 0, 5, 5]])], 3).clamp(-9, 9),
}
MAY_FLAG = {
    "pooling in a network": lambda x: F.max_pool2d(F.conv2d(x, KERNEL), 2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "one axis resized": lambda x: F.interpolate(x, (6, 9), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (4, 9), mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    "grid_sample": lambda x: F.grid_sample(x, GRID, padding_mode="border", align_corners=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "causal attention": lambda x: F.scaled_dot_product_attention(x.nan_to_num(0, 0, 0), x, x * 0 + 1, is_causal=True),
    "layer norm": lambda x: F.layer_norm(x, [6]),
    "group norm": lambda x: F.group_norm(x, 2),
    "instance norm": lambda x: F.instance_norm(x),
    "unique rows": lambda x: x.view(-1, 2).unique(dim=0),
    "variance": lambda x: torch.var_mean(x, 3),
}


def spoiled():
    """A plain image, and that image with one value that is not."""
    plain = torch.randn(1, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    values = (torch.nan, torch.inf, -torch.inf, 1e25)
    others = [plain.put(torch.tensor(place), torch.tensor(value)) for value in values for place in (0, 14, 71)]
    return [(x,) for x in (plain, *others)]


@pytest.mark.parametrize("name", FOLLOWED)
def test_eager_is_followed(name, path):
    judge.check(FOLLOWED[name], spoiled(), path)


@pytest.mark.parametrize("name", MAY_FLAG)
def test_eager_is_followed_or_the_input_is_flagged(name, path):
    judge.check(MAY_FLAG[name], spoiled(), path, may_flag=range(1, 13))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_makes_no_number_of_a_nan(kind, path):
    judge.check(kind(6, 3).eval(), [(x[0],) for (x,) in spoiled()], path, may_flag=range(1, 13))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.tanh().asin().isnan(),
        lambda x: (1 - x.tanh() ** 2).sqrt().isnan(),
        lambda x: (x.tanh() > 1, x.tanh() < -1),
        lambda x: (2 * x).sigmoid().acos().isnan(),
    ],
)
def test_tanh_and_sigmoid_stay_within_their_ranges(model, path):
    judge.check(model, [(torch.linspace(-1, 1, 4000),), (torch.linspace(-10, 10, 4000),)], path)
