"""Where rounding decides eager's own result, a right file does not fail and a wrong one does not pass."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stillgraph
from stillgraph._sources.cases import NOISE_RUNS, Case, Replay
from stillgraph._sources.source import Source
from stillgraph._verification.compare.comparison import compare
from stillgraph._verification.references import eager

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, IMAGE = torch.randn(1, 3, 3, 3, generator=GENERATOR), torch.rand(1, 3, 32, 32, generator=GENERATOR)


def heat(x):
    return F.interpolate(F.conv2d(x, WEIGHT, torch.tensor([0.137])), scale_factor=1.5, mode="bilinear")


def saliency(x):
    y = heat(x)
    return (y - y.min()) / (y.max() - y.min() + 1e-8)


def standardised(x):
    y = heat(x)
    return (y - y.mean()) / (y.std() + 1e-8)


def peaks(x):
    y = saliency(x).flatten()
    return y[y > 0.6]


def blank_differently(model, change):
    return lambda x: change(model(x)) if x.abs().max() == 0 else model(x)


@pytest.mark.parametrize("model", [saliency, standardised, peaks])
def test_a_right_file_passes_though_the_blank_input_is_all_rounding(model, path, tmp_path):
    stillgraph.export(model, (IMAGE,), path, capacity=heat(IMAGE).numel())
    report = stillgraph.verify(model, path, [IMAGE], save_reference=tmp_path / "reference.zip")
    assert report.passed, report
    assert stillgraph.verify(tmp_path / "reference.zip", path).passed


WRONG = {
    "a little on every input": (saliency, lambda x: saliency(x) * 1.001),
    "NaN on the blank input": (saliency, blank_differently(saliency, lambda y: y * torch.nan)),
    "beyond all noise on the blank input": (saliency, blank_differently(saliency, lambda y: y + 100)),
    "on a blank input that is not noisy": (heat, blank_differently(heat, lambda y: y * 1.001)),
    "in an output beside a noisy one": (
        lambda x: [saliency(x), (heat(x),)],
        lambda x: [saliency(x), (blank_differently(heat, lambda y: y * 1.001)(x),)],
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_fails(name, path):
    right, wrong = WRONG[name]
    stillgraph.export(wrong, (IMAGE,), path, verify=False)
    assert stillgraph.verify(right, path, [IMAGE]).verdict == "fail"


def test_a_real_sample_that_is_all_rounding_passes_no_file(path):
    stillgraph.export(lambda x: saliency(x) + 0.01, (IMAGE,), path, verify=False)
    report = stillgraph.verify(saliency, path, [IMAGE * 0], derive=False)
    assert report.verdict == "unknown" and "rounding decides" in report.summary


class Queries(nn.Module):
    """Takes the best 100 of 200 tokens, as a two-stage DETR does. A result depends on its token and on its rank."""

    def __init__(self, head):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 1), nn.Flatten(0))
        self.places, self.ranks, self.head = nn.Parameter(torch.randn(200, 8)), nn.Parameter(torch.randn(100, 8)), head

    def forward(self, x):
        return self.head(self.places[self.score(x).topk(100).indices] + self.ranks)

    def tied_at_the_cut(self, tied):
        x = torch.randn(200, 64)
        near = self.score(x).argsort(descending=True)[100 - tied // 2 :][:tied]
        x[near] = x[near[0]] * (1 + 1e-7 * torch.randn(tied, 64))
        return x


def filtered(rows):
    return rows[rows[:, 0] > 0]


@pytest.mark.parametrize("head", [filtered, lambda rows: rows.square().sum()])
@pytest.mark.parametrize("tied", [2, 8, 12])
def test_a_near_tie_at_a_cut_fails_no_right_file(head, tied, path):
    model = Queries(head)
    samples = [(model.tied_at_the_cut(tied),) for _ in range(8)]
    report = stillgraph.export(model, samples[0], path, samples=samples[1:]).report
    assert {sample.status for sample in report.samples} <= ({"pass"} if tied == 2 else {"pass", "unknown"})


@pytest.mark.parametrize(
    "fault",
    [
        lambda rows: rows[1:],
        lambda rows: torch.cat([rows[:1] + 0.01, rows[1:]]),
        lambda rows: torch.cat([rows, rows[:20] + 1]),
        lambda rows: rows.flip(0),
    ],
)
@pytest.mark.parametrize(("tied", "verdicts"), [(4, {"fail"}), (12, {"fail", "unknown"})])
def test_a_near_tie_at_a_cut_hides_no_other_fault(fault, tied, verdicts, path):
    """Where ties decide a tenth of the rows, a check may be unable to tell."""
    model = Queries(lambda rows: fault(filtered(rows)))
    x = model.tied_at_the_cut(tied)
    stillgraph.export(model, (x,), path, verify=False)
    model.head = filtered
    report = stillgraph.verify(model, path, [x], derive=False)
    assert report.verdict in verdicts, report


@pytest.mark.parametrize(("error", "status"), [(5e-4, "pass"), (2e-3, "unknown"), (2e-2, "fail")])
def test_noise_excuses_up_to_ten_tolerances_however_noisy_eager_is(error, status):
    want = torch.linspace(1, 1.1, 50).numpy()
    case = Case("a", [want], ["x"], outputs=[want], output_names=["y"], tables=[0])
    case.replays = lambda: [Replay([want * (1 + 5e-4)], 0.0)] * NOISE_RUNS
    assert compare(case, [want * (1 - error)], None, False).status == status


def test_replays_are_made_once_and_none_for_decisions_that_the_model_lacks():
    source = Source(heat)
    case = eager.eager_case(source, "a", source.call_of((IMAGE,), None))
    with mock.patch.object(eager, "_run", wraps=eager._run) as run:
        assert len(list(case.replays())) == len(list(case.replays())) == 2 * NOISE_RUNS + 1
    assert run.call_count == 2 * NOISE_RUNS + 3  # one looks for decisions, and one for ties
