"""A model with large state gets a graph for the calls after its first."""

import json

import onnx
import pytest
import torch
from support import judge, serving
from torch import nn

import stillgraph

WIDTH = 64


class Attending(nn.Module):
    """Its first call projects a memory. Each call adds to a cache, unless its input is large."""

    def __init__(self, window=None):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.memory, self.window = nn.Linear(WIDTH, WIDTH), torch.randn(4096, WIDTH), window
        self.keys = self.past = None
        self.calls = 0

    def forward(self, x):
        if self.keys is None:
            self.keys, self.past = self.project(self.memory * x.mean()), x
        elif x.max() < 50:
            self.past = torch.cat([self.past, x])
        self.past = self.past[-self.window :] if self.window else self.past
        self.calls += 1
        return (x @ self.past.T / 8).softmax(1) @ self.past + (x @ self.keys.T).mean() / self.calls


def stream(*lengths):
    return [(torch.randn(length, WIDTH) + 100 * (at == 2),) for at, length in enumerate(lengths)]


def state_of(path):
    manifest = json.loads(onnx.load(path, load_external_data=False).metadata_props[0].value)
    return {pair["input"]: pair for pair in manifest["state"]}


def test_later_calls_do_their_own_work_alone(path):
    result = serving.check(Attending, stream(2, 2, 2, 2, 2), path, capacity=16)
    (later,) = result.later
    judge.assert_static(later)
    assert state_of(later)["keys"] == {"input": "keys"}
    assert state_of(later)["past"] == {"input": "past", "output": "past_next", "axis": 0, "count": "state"}
    assert all(x.dims != [4096, WIDTH] for x in onnx.load(later).graph.initializer)
    assert any(later.name in sample.name for sample in result.report.samples)


def test_a_full_cache_stays_flagged_until_a_reset(path):
    stillgraph.export(Attending(), stream(2)[0], path, capacity=16)
    step, x = stillgraph.load(path, on_inexact="return"), torch.randn(2, WIDTH).numpy()
    assert [step(x).exact for _ in range(10)] + [step(x + 100).exact] == [True] * 8 + [False] * 3
    step.reset()
    assert step(x).exact and step(x).exact


def test_the_file_does_without_that_graph(path):
    (later,) = stillgraph.export(Attending(), stream(2)[0], path, capacity=16).later
    later.unlink()
    with pytest.warns(RuntimeWarning, match=r"later1\.onnx is missing"):
        file = serving.LoadedFile(path)
    assert serving.outcomes(file, Attending, [[x] for x in stream(2, 2, 2, 2)]) == ["exact"] * 4


@pytest.mark.parametrize("window", [None, 5])
def test_with_tiers_of_an_axis(window, path):
    options = {"dynamic_axes": {"x": {0: "rows"}}, "capacity": {"rows": (1, 4), "state": 32}}
    result = serving.check(lambda: Attending(window), stream(3, 1, 4, 2, 1, 4), path, **options)
    assert list(result.later.values()) == [{"rows": 1}, {"rows": 4}]


def test_small_state_makes_one_file(path):
    class Summing(nn.Module):
        seen = torch.zeros(0, WIDTH)

        def forward(self, x):
            self.seen = torch.cat([self.seen, x])
            return self.seen.sum(0)

    assert not stillgraph.export(Summing(), stream(2)[0], path, capacity=16).later
    assert list(path.parent.iterdir()) == [path]
