"""A layer that both sides of a branch call is in the file once, whatever keeps their paths apart."""

import pytest
import torch
from support import judge, serving
from torch import nn
from torch.nn import functional as F

ROWS, WIDTH = 5, 8
LAYER = ROWS * WIDTH * WIDTH
SAMPLES = [
    (torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(n)) + s,) for n, s in enumerate((2, -2, 9, -9))
]


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.layers = body, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        return self.body(self.layers, x)


def another_function_in_each_block(layers, x):
    activation = torch.relu if x.sum() > 0 else torch.tanh
    for layer in layers:
        x = x + activation(layer(x))
    return x


def a_mask_or_none(layers, x):
    mask = x > 1 if x.mean() > 0 else None
    for layer in layers:
        x = layer(x) if mask is None else layer(x).masked_fill(mask, 0).cumsum(0)
    return x


def four_paths_and_a_check_on_one(layers, x):
    kind = "abcd"[2 * bool(x.mean() > 0) + bool(x.mean().abs() > 5)]
    for layer in layers:
        x = {"a": torch.sin, "b": torch.cos, "c": torch.relu, "d": lambda y: y[(y[:, 0] > 0).long()]}[kind](layer(x))
    return x


def one_side_skips_a_layer(layers, x):
    for layer in layers if x.sum() > 0 else layers[::2]:
        x = layer(x).relu() * 2
    return x


def fewer_rows_on_one_side(layers, x):
    x, finish = (x[:3], torch.amax) if x.sum() > 0 else (x, torch.amin)
    for layer in layers:
        x = layer(x) - finish(x, 0)
    return x


@pytest.mark.parametrize(
    "body",
    [
        another_function_in_each_block,
        a_mask_or_none,
        four_paths_and_a_check_on_one,
        one_side_skips_a_layer,
        fewer_rows_on_one_side,
    ],
)
def test_each_layer_is_there_once(body, path):
    assert judge.check(Net(body), SAMPLES, path).macs == 4 * LAYER


def test_sides_that_call_the_layers_in_another_order_share_what_they_can(path):
    def body(layers, x):
        for layer in layers if x.sum() > 0 else layers[::-1]:
            x = layer(x).tanh()
        return x

    assert judge.check(Net(body), SAMPLES, path).macs == 7 * LAYER


def test_a_layer_that_one_path_calls_twice_stays_twice(path):
    def body(layers, x):
        finish = torch.sin if x.sum() > 0 else torch.cos
        return finish(layers[0](finish(layers[0](x)) + x))

    assert judge.check(Net(body), SAMPLES, path).macs == 2 * LAYER


def test_convolutions_on_a_varying_size(path):
    def build():
        torch.manual_seed(0)
        layers = [nn.Conv1d(2, 2, 3, padding=1) for _ in range(3)]

        def model(x):
            activation = F.elu if x.shape[2] > 4 else torch.sin
            for layer in layers:
                x = x + activation(layer(x))
            return x

        return model

    samples = [(torch.randn(1, 2, n),) for n in (3, 5, 1, 6)]
    result = serving.check(build, samples, path, dynamic_axes={"x": {2: "n"}}, capacity=6)
    assert result.macs == 3 * 2 * 2 * 3 * 6


def test_a_llama_with_a_mask_has_the_cost_of_one_path(path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    net = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()

    def model(ids, mask):
        return net(ids, attention_mask=mask, use_cache=False).last_hidden_state

    samples = [
        (torch.randint(50, (1, n)), (torch.arange(n) < real).long()[None]) for n, real in ((6, 6), (1, 1), (8, 5))
    ]
    axes = {"ids": {1: "t"}, "mask": {1: "t"}}
    result = serving.check(lambda: model, samples, path, dynamic_axes=axes, capacity=8)
    assert result.macs < 1.1 * 2 * 8 * (32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 2 * 8 * 32)
