"""Random draws become inputs."""

import json
import random

import numpy as np
import onnx
import pytest
import torch
from scipy import stats
from support import judge

import stillgraph
from stillgraph._base.noise import fixed_noise

N = 4000
CHANCES = torch.tensor([0.1, 0.0, 0.6, 0.3])
DRAWS = """
torch.rand(N); torch.randn(N); torch.rand_like(x); torch.randn_like(x.half()); torch.randint(3, 9, (N,))
torch.randint(10**12, (N,)); torch.randint_like(x, 5); torch.randperm(N); torch.bernoulli(x * 0.3)
x.clone().bernoulli_(0.8)
torch.multinomial(CHANCES, N, True); torch.multinomial(x[:, None] * CHANCES, 1); torch.empty(N).normal_(2, 3)
torch.multinomial(x[:, None] * CHANCES, 2)[:, 1]; x.clone().uniform_(-2, 5); x.long().random_(2, 7)
x.clone().cauchy_(1, 2)
torch.normal(x, x * 2); torch.normal(1.0, 0.5, (N,)); x.clone().exponential_(2); x.clone().geometric_(0.3)
x.clone().log_normal_(0, 0.5); torch.nn.functional.gumbel_softmax(x[:, None] * CHANCES)[:, 2]
torch.distributions.Categorical(x[:, None] * CHANCES).sample(); torch.distributions.Normal(x, 2).rsample()
torch.randn(N) - torch.randn(N); torch.empty(N, dtype=torch.bool).bernoulli_(x * 0.2)
torch.randn(N, out=torch.zeros(N))
"""


@pytest.mark.parametrize("expression", [part.strip() for part in DRAWS.strip().replace("\n", ";").split(";")])
def test_the_file_draws_from_eagers_distribution(expression, path):
    model, x = eval(f"lambda x: {expression}", {"torch": torch, "N": N, "CHANCES": CHANCES}), torch.ones(N)
    assert stillgraph.export(model, (x,), path).report.passed
    judge.assert_static(path)
    got, want = stillgraph.load(path, seed=0)(x)[0], model(x).numpy()
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert stats.ks_2samp(got.ravel().astype(float), want.ravel().astype(float), method="asymp").pvalue > 1e-4


def jittered(x):
    kept = x[x > 0]
    kept = kept + torch.randn_like(kept)
    if x[0] > 0:
        kept = kept * torch.rand(())
    return kept[torch.randperm(len(kept))]


def test_verification_gives_both_the_same_draws_on_each_path_and_size(path, tmp_path):
    samples = [(torch.randn(9),) for _ in range(6)] + [(-torch.ones(9),)]
    stillgraph.export(jittered, samples[0], path)
    assert stillgraph.verify(jittered, path, samples, strict=True, save_reference=tmp_path / "saved.zip").passed
    assert stillgraph.verify(tmp_path / "saved.zip", path).passed
    assert stillgraph.verify(lambda x: jittered(x).flip(0), path, samples).verdict == "fail"


def test_load_draws_with_a_seed_or_takes_the_noise(path):
    stillgraph.export(lambda x: x + torch.randn(3), (x := torch.ones(3),), path)
    manifest = json.loads(onnx.load(path).metadata_props[0].value)
    assert (manifest["format"], manifest["inputs"]) == (2, [{"name": "x", "counts": [None]}])
    assert manifest["noise"] == [{"name": "noise", "distribution": "normal", "draw": 0}]
    run, again = stillgraph.load(path, seed=5), stillgraph.load(path, seed=5)
    assert (run.input_names, run.noise_shapes) == (["x"], {"noise": (3,)})
    assert run(x)[0].tolist() == again(x)[0].tolist() != run(x)[0].tolist()
    assert run(x, noise=np.float32([1, 2, 3]))[0].tolist() == [2, 3, 4]
    with pytest.raises(stillgraph.StillgraphError, match="'noise'"):
        run(x, noise=np.zeros(4, np.float32))


def test_a_draw_that_is_not_used_leaves_no_input(path):
    judge.check(lambda x: (torch.rand(()), x * 2)[1], [(torch.ones(2),)], path)
    assert judge.File(path).manifest["format"] == 1


def test_probabilities_that_eager_rejects_clear_exact(path):
    stillgraph.export(lambda p: torch.multinomial(p, 1), (CHANCES,), path)
    run = stillgraph.load(path, on_inexact="return")
    assert [run(p).exact for p in (CHANCES, CHANCES * 0, CHANCES - 0.05)] == [True, False, False]
    assert {int(run(CHANCES, noise=np.float32([u]))[0][0]) for u in (0, 0.1, 0.1000001, 1)} <= {0, 2, 3}


def seeded(x):
    torch.manual_seed(0)
    return x + torch.rand(2)


def repeated(x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(2)
    return x + first - torch.rand(2)


@pytest.mark.parametrize("model", [seeded, repeated, lambda x: x + torch.rand(2, generator=torch.Generator())])
def test_draws_that_the_model_fixes_are_refused(model, path):
    with pytest.raises(stillgraph.StillgraphError, match="cannot repeat"):
        stillgraph.export(model, (torch.ones(2),), path, verify=False)


def test_the_draws_of_verification_are_sound_and_nest():
    assert np.array_equal(fixed_noise(3, "normal", (9, 7))[:2, :5], fixed_noise(3, "normal", (2, 5)))
    for name, distribution in (("norm", "normal"), ("uniform", "uniform")):
        assert stats.kstest(fixed_noise(0, distribution, (100, 100)).ravel(), name).pvalue > 1e-4


@pytest.mark.parametrize(
    "draw", [lambda: np.random.uniform(0, 1), lambda: random.random(), lambda: random.uniform(0, 1)]
)
def test_a_draw_from_python_is_refused_only_if_it_matters(draw, path):
    def dropping(x, training):
        chance = draw()
        return x if training and chance < 1e-9 else x * 2

    judge.check(lambda x: dropping(x, False), [(torch.ones(2),)], path)
    for model in (lambda x: dropping(x, True), lambda x: x * (draw() == draw()), lambda x: x + draw()):
        with pytest.raises(stillgraph.StillgraphError, match="random numbers from Python"):
            stillgraph.export(model, (torch.ones(2),), path, verify=False)
