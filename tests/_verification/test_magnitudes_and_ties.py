"""One kind of value does not excuse errors in another, and what torch leaves open is no failure."""

import numpy as np
import pytest
import torch
from torch import nn

import stillgraph
from stillgraph._sources.cases import Case, Replay
from stillgraph._verification.compare.comparison import compare
from stillgraph._verification.compare.conditioning import OTHER_ROUNDING

X = [torch.randn(4, 32, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]
HEAD = [torch.randn(1, 84, 200, generator=torch.Generator().manual_seed(0)) * 0.4]
PAIRS = torch.tensor([1, 0, 3, 2])


def masked(x, fill=-1e9, first=29):
    return x.masked_fill(torch.arange(32) >= first, fill)


def head(x, gain=1.0, shift=0.0):
    return torch.cat([x[:, :4].sigmoid() * 640, (x[:, 4:] - 7).sigmoid() * gain + shift], 1)


def one_large(x):
    return torch.cat([x.flatten(), x.new_full([1], 1e6)])


WRONG = {
    "zeros beside a mask": (masked, lambda x: masked(x * 0), X),
    "a small error beside a mask": (masked, lambda x: masked(x + 0.002), X),
    "beside a mask of most entries": (lambda x: masked(x, first=2), lambda x: masked(x * 1.01, first=2), X),
    "beside an added mask": (lambda x: x + masked(x * 0, -1e4), lambda x: x * 1.01 + masked(x * 0, -1e4), X),
    "beside the least float": (lambda x: masked(x, -3.4e38), lambda x: masked(x.flip(0), -3.4e38), X),
    "the zeros of a mask": (lambda x: masked(x * 0), lambda x: masked(x * 0 + 0.01), X),
    "beside one large entry": (one_large, lambda x: one_large(x + 0.002), X),
    "argmin beside a mask": (lambda x: masked(x).argmax(1), lambda x: masked(-x).argmax(1), X[:1]),
    "a threshold beside a mask": (lambda x: x[masked(x) > 0.5], lambda x: x[masked(x) > 0.7], X),
    "top-k beside a mask": (lambda x: masked(x).topk(3).indices, lambda x: masked(x).topk(4).indices[:, 1:], X),
    "rounding beside a mask": (lambda x: masked(x).floor()[:, :9], lambda x: masked(x).ceil()[:, :9], X),
    "low scores on the second axis": (head, lambda x: head(x, 0.0), HEAD),
    "low scores a little off": (head, lambda x: head(x, 1.05), HEAD),
    "low scores on the last axis": (lambda x: head(x).mT, lambda x: head(x, 0.5).mT, HEAD),
    "high scores on the first axis": (lambda x: head(x, 300)[0], lambda x: head(x, 300, 0.005)[0], HEAD),
    "rows beside a constant": (lambda x: (x, torch.ones(4)), lambda x: (x.flip(0), torch.ones(4)), X),
    "rows beside tied labels": (lambda x: (x, PAIRS // 2 / 3), lambda x: (x[PAIRS], PAIRS // 2 / 3), X),
    "ties of a stable sort": (
        lambda x: x.round().argsort(stable=True),
        lambda x: 31 - x.flip(1).round().argsort(stable=True),
        X,
    ),
    "the worst integers": (lambda x: x.round().long().topk(5), lambda x: x.round().long().topk(5, largest=False), X),
    "indices that do not tie": (lambda x: x.round().topk(5).indices, lambda x: (x.round().topk(5).indices + 1) % 32, X),
    "much beside float16": (lambda x: x.half().tanh().float(), lambda x: x.half().tanh().float() * 1.1, X),
    "float32 beside float16": (
        lambda x: [(x.half() * 3).float(), (x,)],
        lambda x: [(x.half() * 3).float(), (x * 1.002,)],
        X,
    ),
}
LAYER = nn.Linear(32, 32).half()
RIGHT = {
    "topk": lambda x: x.topk(5),
    "topk of few levels": lambda x: x.round().topk(5, largest=False),
    "topk of integers": lambda x: x.round().long().topk(5),
    "rows by tied scores": lambda x: x.T[x[0].round().topk(9).indices].cumsum(0),
    "kthvalue": lambda x: x.round().kthvalue(3),
    "median": lambda x: x.round().long().median(1),
    "an unstable sort": lambda x: x.repeat(1, 200).round().argsort(descending=True),
    "float16 inside": lambda x: x.half().softmax(-1).float(),
    "a float16 layer": lambda x: LAYER(LAYER(x.half()).relu()).float().cumsum(1),
    "a decision on float16": lambda x: x[LAYER(x.half()).float() > 0.1],
    "bfloat16 inside": lambda x: (x.bfloat16() * 3 + 1).float(),
    "logits beside a mask": lambda x: masked((x @ x.T @ x).log_softmax(1)),
    "what large terms leave": lambda x: torch.cat([(x * 300).flatten(), (x - x.mean(1, keepdim=True)).sum(1) * 300]),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_fails(name, path):
    right, wrong, samples = WRONG[name]
    stillgraph.export(wrong, (samples[0],), path, verify=False)
    assert stillgraph.verify(right, path, samples).verdict == "fail"


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_file_passes(name, path, tmp_path):
    stillgraph.export(RIGHT[name], (X[0],), path, verify=False)
    report = stillgraph.verify(RIGHT[name], path, X, save_reference=tmp_path / "reference.zip")
    assert report.passed, report
    assert stillgraph.verify(tmp_path / "reference.zip", path).passed


@pytest.mark.parametrize("seed", [27, 63, 96, 116])  # with each, a value lies within one bit of the threshold
def test_a_near_decision_on_widened_float16_is_excused(seed, path):
    torch.manual_seed(seed)
    layer = nn.Linear(32, 32).half()

    def above(threshold):
        return lambda x: x[layer(x.half()).float() > threshold]

    stillgraph.export(above(0.1), (X[0],), path, verify=False)
    assert stillgraph.verify(above(0.1), path, X).passed
    assert stillgraph.verify(above(0.12), path, X).verdict == "fail"


def test_tied_rows_that_only_rounding_moves_may_change_places():
    rows = np.float32([[1, 6, 0.9], [7, 2, 0.500001], [3, 8, 0.5], [5, 4, 0.1]])
    tied, apart = rows[[0, 2, 1, 3]], rows[[1, 0, 2, 3]]

    def status(got, replayed):
        case = Case("", [], [], outputs=[rows], output_names=["rows"], tables=[0])
        case.replays = lambda: [Replay([replayed], 0.0, [OTHER_ROUNDING])]
        return compare(case, [got]).status

    assert (status(tied, tied), status(tied, rows)) == ("pass", "fail") and status(apart, apart) != "pass"
