"""Long sums against eager, on flat frames too, where each step of a plain sum rounds the same way."""

import pytest
import torch
from support import judge
from torch.nn import functional as F

import stillgraph

SCALE, SHIFT = torch.tensor([1.5, -0.3]), torch.tensor([0.1, 2.0])
SUMS = {
    "mean of rows": lambda x: x.view(-1, 2).mean(0),
    "sum over axes apart": lambda x: x.sum((1, 3)).sum() + x.sum((0, 2, 3)),
    "variance": lambda x: torch.var_mean(x.view(-1, 2), 0),
    "filtered": lambda x: x.view(-1, 2)[x.view(-1, 2)[:, 0] > 0.01].mean(0),
    "instance norm": lambda x: (F.instance_norm(x), F.instance_norm(x, weight=SCALE, bias=SHIFT)),
    "group norm": lambda x: F.group_norm(x, 1, SCALE, SHIFT),
    "small groups": lambda x: F.group_norm(x[..., :90, :90], 2, SCALE, SHIFT),
    "norm by the batch": lambda x: F.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: (F.layer_norm(x, x.shape[1:]), F.layer_norm(x, x.shape[3:])),
    "running sums": lambda x: x.view(-1, 2).cumsum(0),
    "running products": lambda x: (x.flatten().clamp(max=4) * 2.0**-20 + 1).cumprod(0),
}


def frames():
    noise = torch.rand(1, 2, 317, 331, generator=torch.Generator().manual_seed(0))
    letterboxed = (noise * 255).index_fill(2, torch.arange(150), 114)
    return [(x,) for x in (noise, torch.full_like(noise, 0.7), torch.full_like(noise, 114.3), letterboxed)]


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum(name, path):
    judge.check(SUMS[name], frames(), path, verify=False, capacity=110_000 if name == "filtered" else None)


def test_a_long_softmax(path):
    """Against float64, since eager's own sum is off by 1e-4 on a CPU with AVX2."""

    def model(x):
        return (x.flatten() / 850).softmax(0) * x.numel()

    stillgraph.export(model, frames()[0], path, verify=False)
    for (x,) in frames():
        (got,), _ = judge.File(path).run((x,))
        assert abs(got - model(x.double()).numpy()).max() < 2e-6


def test_a_layer_norm_in_an_opset_that_lacks_the_operator(path):
    judge.check(SUMS["layer norm"], frames(), path, verify=False, opset=13)


def test_a_mean_beside_a_variance_is_within_a_few_bits(path):
    stillgraph.export(lambda x: (x.mean(), x.std()), (torch.rand(2025),), path)
    for level in torch.linspace(0.1, 0.9, 30):
        (mean, spread), _ = judge.File(path).run((level.expand(2025).clone(),))
        assert mean == pytest.approx(float(level), rel=4e-7) and spread == 0


@pytest.mark.parametrize("target", [None, "openvino"])
def test_a_phase_does_not_drift_with_or_without_float64(target, path):
    samples = [(torch.full([48000], pitch),) for pitch in (0.0, 220.0, 97.3)]
    judge.check(lambda f0: torch.sin(2 * torch.pi * (f0 / 16000).cumsum(0)), samples, path, target=target)
