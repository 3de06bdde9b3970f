import tracemalloc

import numpy as np
import pytest
import torch
from conformance.cases import early_exit_depth, moe_skip_idle_experts, nms_max_det_cap
from support.models import TinyDetector, images
from torch import nn
from torchvision.ops import nms

import stillgraph

BLACK = (torch.zeros(1, 3, 32, 32),)


def legacy_export(model, args, path):
    torch.onnx.export(model, args, path, dynamo=False)


def test_empty_outputs_prove_nothing(path):
    stillgraph.export(TinyDetector(), images()[0], path)
    report = stillgraph.verify(TinyDetector(), path, [BLACK])
    assert (report.verdict, bool(report)) == ("unknown", False)
    assert "empty outputs" in report.headline
    assert stillgraph.verify(TinyDetector(), path, [BLACK], require_coverage=True).verdict == "fail"
    with pytest.raises(AssertionError, match="CANNOT TELL"):
        stillgraph.testing.assert_equivalent(TinyDetector(), path, [BLACK])


def two_ways(x):
    return x.sin() if x.sum() > 0 else x.cos()


def test_a_branch_that_was_never_taken(path):
    positive = [torch.ones(3)]
    stillgraph.export(two_ways, (positive[0],), path)
    report = stillgraph.verify(two_ways, path, positive, derive=False)
    assert report.passed and "one side of the branch at test_verdicts.py:" in report.headline
    assert stillgraph.verify(two_ways, path, positive, derive=False, require_coverage=True).verdict == "fail"
    assert stillgraph.verify(two_ways, path, positive, require_coverage=True).passed  # the blank input takes it


def test_a_false_exact_is_reported_with_its_cause(path):
    def model(x):
        return x[x > 0]

    stillgraph.export(model, (torch.tensor([1.0, 0, 0]),), path, capacity=2)
    report = stillgraph.verify(model, path, [torch.ones(3)])
    assert (report.verdict, report.samples[0].status) == ("unknown", "inexact")
    assert "exact is false: mask (test_verdicts.py:" in report.summary and "needs 3" in report.summary


class Capped(nn.Module):
    def forward(self, unused, boxes, scores):
        keep = nms(boxes, scores, 0.5)
        return boxes[keep[:2] if len(keep) > 2 else keep]


@pytest.mark.filterwarnings("ignore")
def test_anyones_file(path):
    legacy_export(TinyDetector().eval(), images()[0], path)
    assert stillgraph.verify(TinyDetector(), path, images()).passed

    piled, apart = (torch.arange(4.0)[:, None] * step + torch.tensor([0, 0, 9, 9]) for step in (0.1, 20))
    samples = [(torch.ones(1, dtype=torch.int8), boxes, torch.rand(4)) for boxes in (piled, apart)]
    legacy_export(Capped(), samples[0], path)  # freezes the branch, and drops the unused input
    assert stillgraph.verify(Capped(), path, samples[:1], derive=False).passed
    assert stillgraph.verify(Capped(), path, samples).verdict == "fail"


def test_samples_of_every_kind(path, tmp_path):
    model, (x,) = TinyDetector(), images()[0]
    stillgraph.export(model, (x,), path)
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / "a.npy", x.numpy().astype(">f4"))
    np.savez(folder / "b.npz", image=np.asfortranarray(x.numpy()))
    torch.save({"image": x}, folder / "c.pt")
    (folder / "notes.txt").write_text("not a sample")
    (folder / "._a.npy").write_text("not one either")
    report = stillgraph.verify(model, path, [folder, x, x.numpy(), (x,), str(folder / "a.npy")], derive=False)
    assert [s.name for s in report.samples] == [
        "a.npy",
        "b.npz",
        "c.pt",
        "sample 1",
        "sample 2",
        "sample 3",
        "a.npy_",
    ]
    assert report.passed


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([torch.ones(3)], r"sample 0 does not fit.*float32\[1, 3, 32, 32\]"),
        (7, "list of"),
    ],
)
def test_wrong_samples(samples, message, path):
    stillgraph.export(TinyDetector(), images()[0], path)
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.verify(TinyDetector(), path, samples)


def test_samples_are_streamed(path):
    def peak(count):
        tracemalloc.start()
        assert stillgraph.verify(torch.sin, path, (torch.rand(250_000) for _ in range(count))).passed
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    stillgraph.export(torch.sin, (torch.rand(250_000),), path)
    assert peak(200) - peak(20) < 1_000_000  # one sample's size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [early_exit_depth, moe_skip_idle_experts, nms_max_det_cap])
def test_torchs_frozen_branches_fail_and_our_export_passes(case, path):
    model, samples = case.build(), case.samples()
    legacy_export(model, samples[0], path)
    assert stillgraph.verify(model, path, samples, derive=False).verdict == "fail"
    stillgraph.export(model, samples[0], path)
    assert stillgraph.verify(model, path, samples).passed
