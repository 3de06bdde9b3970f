"""A difference is excused only with evidence from eager, and the report names it."""

import numpy as np
import pytest
import torch
from support.models import random_boxes
from torchvision.ops import nms

import stillgraph
from stillgraph._sources.cases import MARGINS
from stillgraph._sources.kinds import source_for
from stillgraph._sources.trees import Call
from stillgraph._verification.references.eager import eager_case

NUDGE = 3e-7


def verdicts(model, exported, sample, path):
    stillgraph.export(exported, sample, path, verify=False)
    report = stillgraph.verify(model, path, [sample], derive=False)
    return report, stillgraph.verify(model, path, [sample], derive=False, strict=True).verdict


def scored(*special):
    scores = torch.linspace(0.9, 0.1, 20) + 0.003
    for place, value in special:
        scores[place] = value
    return random_boxes(20, 900.0), scores


def best_first(boxes, scores, nudge=0.0):
    order = (scores + nudge * torch.arange(20)).argsort(descending=True)
    return boxes[order], scores[order]


def thresholded(boxes, scores, nudge=0.0):
    return boxes[scores + nudge > 0.3], scores[scores + nudge > 0.3]


def top_five(boxes, scores, nudge=0.0):
    best = (scores + nudge * torch.arange(20)).topk(5).indices
    return boxes[best], scores[best]


def behind_a_proposal(boxes, scores, nudge=0.0):
    """The near decision is on a score that no output shows."""
    return {"area": (boxes[scores + nudge > 0.3] ** 2).sum(1).sort().values}


def label_map(boxes, scores, nudge=0.0):
    return torch.stack([scores, torch.full_like(scores, 0.3) - nudge]).argmin(0)


def rounded(boxes, scores, nudge=0.0):
    return ((scores + nudge) * 10).long(), boxes


def suppressed(boxes, scores, nudge=0.0):
    boxes = torch.cat([torch.tensor([[0.1, 0.1, 10.1, 10.1], [0.1, 0.1, 5.0999, 10.1]]), boxes[2:]])
    return boxes[nms(boxes, scores, 0.5 - 100 * nudge)]


@pytest.mark.parametrize(
    ("model", "near", "far", "reason"),
    [
        (best_first, [(3, 0.7), (4, 0.7 - 1e-7)], None, "changed places between tied scores"),
        (thresholded, [(15, 0.3 - 1e-7)], [(15, 0.29)], "a comparison at test_evidence.py"),
        (top_five, [(4, 0.75), (5, 0.75 - 1e-7)], None, "topk at test_evidence.py"),
        (behind_a_proposal, [(15, 0.3 - 1e-7)], [(15, 0.29)], "a comparison at test_evidence.py"),
        (label_map, [(15, 0.3 - 1e-7)], [(15, 0.29)], "argmin at test_evidence.py"),
        (rounded, [(15, 0.3 - 1e-7)], [(15, 0.29)], "a rounding at test_evidence.py"),
        (suppressed, [], None, "NMS at test_evidence.py"),
    ],
)
def test_a_near_decision_is_excused_and_a_clear_one_is_not(model, near, far, reason, path):
    report, strict = verdicts(model, lambda *sample: model(*sample, NUDGE), scored(*near), path)
    assert (report.verdict, strict) == ("pass", "fail")
    assert reason in report.samples[0].excused[0]
    if far:
        assert verdicts(model, lambda *sample: model(*sample, 0.02), scored(*far), path)[0].verdict == "fail"


def test_one_near_row_does_not_excuse_another(path):
    def both(boxes, scores):
        return [column[1:] for column in thresholded(boxes, scores, NUDGE)]

    report, _ = verdicts(thresholded, both, scored((15, 0.3 - 1e-7)), path)
    assert report.verdict == "fail"
    assert "row 0 of eager" in report.summary


def test_an_exact_tie_with_a_threshold_is_no_rounding(path):
    sample = (torch.tensor([0.25, 0.5, 0.75]),)
    assert verdicts(lambda x: x[x > 0.5], lambda x: x[x >= 0.5], sample, path)[0].verdict == "fail"


def test_where_all_scores_tie_it_cannot_tell(path):
    def model(rows, scores):
        return rows[scores.topk(30).indices].sum(1, keepdim=True).cumsum(0)

    report, _ = verdicts(model, model, (torch.rand(3000, 2), torch.full((3000,), 0.3)), path)
    assert (report.verdict, report.exit_status) == ("unknown", 3)
    assert "tie" in report.headline


@pytest.mark.parametrize(
    ("model", "wrong"),
    [
        (lambda x: x * 1e-3, lambda x: x * 1.01e-3),
        (lambda x: torch.stack([x * 640, x * 0.1], 1), lambda x: torch.stack([x * 640, x * 0.1 + 0.005], 1)),
        (lambda x: x / 0, lambda x: -x / 0),
        (lambda x: x.log().log(), lambda x: x.log().log().nan_to_num()),
        (lambda x: (x * 9).long() + 2**60, lambda x: (x * 9).long() + 2**60 + 1),
        (lambda x: x > 0.5, lambda x: x > 0.7),
        (lambda x: x.half(), lambda x: x.half() * 1.05),
    ],
)
def test_each_kind_of_value_is_checked(model, wrong, path):
    sample = (torch.rand(50),)
    assert verdicts(model, model, sample, path)[0].verdict == "pass"
    assert verdicts(model, wrong, sample, path)[0].verdict == "fail"


def test_the_tolerance_that_would_pass_is_given(path):
    sample = (torch.linspace(0, 8, 50),)
    (output,) = verdicts(lambda x: x, lambda x: x + 0.04, sample, path)[0].outputs
    np.testing.assert_allclose([output.max_error, output.passes_at], [0.04, 0.005], rtol=1e-3)
    assert stillgraph.verify(lambda x: x, path, [sample], derive=False, tolerance=output.passes_at * 1.01)


def test_cancellation_is_no_false_alarm(path):
    sample = (torch.randn(4000) + 3,)
    assert verdicts(*[lambda x: (x - x.mean()).mean()] * 2, sample, path)[0].verdict == "pass"


@pytest.mark.parametrize(("gain", "verdict"), [(500, "pass"), (30_000, "unknown")])
def test_a_model_that_amplifies_rounding(gain, verdict, path):
    def model(x, moved=0.0):
        return (x * (1 + moved) * gain).sin()

    sample = (1 + torch.rand(200),)
    assert verdicts(model, lambda x: model(x, 2.4e-7), sample, path)[0].verdict == verdict
    assert verdicts(model, lambda x: model(x) + 0.2, sample, path)[0].verdict == "fail"


def test_the_open_order_of_an_unsorted_top_k(path):
    def model(x):
        return x.topk(20, sorted=False).indices

    report, strict = verdicts(model, model, (torch.rand(50),), path)
    assert (report.verdict, strict) == ("pass", "fail")


@pytest.mark.parametrize("first", range(4))
def test_the_first_two_replays_swap_any_near_pair(first):
    boxes, scores = scored()
    scores[first + 1] = scores[first] * (1 - 1.7e-6)
    case = eager_case(source_for(lambda *given: nms(*given, 1.0)), "", Call.of((boxes, scores), {}))
    replay = next(iter(case.replays()))
    assert replay.margin == MARGINS[0] and replay.outputs[0][first : first + 2].tolist() == [first + 1, first]
