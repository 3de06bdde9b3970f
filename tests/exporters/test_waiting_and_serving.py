"""What an export tells: how far it is, why it takes long, all that stands in its way, and whether the file serves."""

import itertools
import threading
import types

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import stillgraph
from stillgraph._base import progress

X = torch.tensor([1.0, -2.0, 3.0, 0.98, 0.5, -1.0, 2.0, 4.0])


def spelled(x):
    word = ""
    for value in x:
        word += "a" if value > 0 else "b"
    return x * word.count("ab")


def test_python_is_told_of_a_long_stage(path, monkeypatch, capsys):
    told = threading.Event()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "print", lambda *text, **how: print(*text, **how) or told.set(), raising=False)
    stillgraph.export(spelled, (X[:6],), path)
    assert told.is_set() and capsys.readouterr().err.startswith("stillgraph [")
    assert "stillgraph progress" not in [thread.name for thread in threading.enumerate()]


def test_a_quick_export_is_silent(path, capsys):
    stillgraph.export(torch.neg, (X,), path)
    assert capsys.readouterr() == ("", "")


def test_out_of_time_names_the_line_and_what_keeps_paths_apart(path, monkeypatch):
    ticks = itertools.count()  # a second for each look at the clock
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
    with pytest.raises(stillgraph.StillgraphError) as refusal:
        stillgraph.export(spelled, (X,), path, max_seconds=2000)
    parts = "used up its 2000 seconds", 'word += "a" if value > 0', "they differ in `word`", "--max-seconds"
    assert [part for part in parts if part not in str(refusal.value)] == []
    assert not path.exists()


@pytest.mark.parametrize("seconds", [0, -1, "60", True, float("nan")])
def test_max_seconds_is_checked(seconds, path):
    with pytest.raises(stillgraph.StillgraphError, match="max_seconds is a number above 0"):
        stillgraph.export(torch.neg, (X,), path, max_seconds=seconds)


def test_out_of_paths_names_them_too(path):
    warning = stillgraph.export(spelled, (X,), path, max_paths=20).warnings[-1]
    assert "paths multiply at test_waiting_and_serving.py:" in warning and "they differ in `word`" in warning


def halved(x):
    while x.max() > 1:
        x = x / 2
    return x


def tripled_elsewhere(x):
    return torch.from_numpy(np.i0(x.numpy()) * 3) if not x.any() else x


@pytest.mark.parametrize(
    ("model", "options", "why"),
    [
        (halved, {"capacity": {"turns": 2}}, "5% higher, exact is false: turns"),
        (lambda x: x[x > 1], {"capacity": 3}, "5% higher, exact is false: mask"),
        (lambda x: x * len("a" * int((x > 1).sum())), {"max_paths": 1}, "missing branch"),
        (tripled_elsewhere, {}, "blank, exact is false: the input takes a missing branch"),
    ],
)
def test_a_file_for_its_example_alone_does_not_pass(model, options, why, path):
    report = stillgraph.export(model, (X,), path, **options).report
    assert report.verdict == "unknown"
    assert "inputs like the samples are flagged" in report.summary and why in report.summary
    assert stillgraph.verify(model, path, [(X,)]).verdict == "unknown"
    assert stillgraph.verify(model, path, [(X,)], derive=False).passed


def ranked(x, largest=True):
    return torch.from_numpy(np.i0(x.numpy())[::-1].copy())


def smoothed(x):
    return {"values": torch.from_numpy(np.convolve(x.numpy(), np.ones(2, np.float32)))}


def formatted(x):
    return x * len(f"{x.sum():.2f}")


def three_obstacles(x):
    return formatted(smoothed(ranked(x * 2) + 1)["values"].abs())


def test_all_obstacles_are_listed_with_hooks_to_paste(path):
    with pytest.raises(stillgraph.StillgraphError) as refusal:
        stillgraph.export(three_obstacles, (X,), path)
    text = str(refusal.value)
    assert "found 2 more" in text and "def static_ranked(original, x, largest=True):" in text
    assert [name for name in ("ranked", "smoothed", "formatted") if f"hook('{__name__}.{name}')" not in text] == []
    assert three_obstacles(X).shape == (9,)


def test_advice_for_a_library_is_a_hook(path, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "strided_library.py").write_text("def step(x):\n    return x * x[x > 0][::2].stride(0)\n")
    monkeypatch.syspath_prepend(folder)
    import strided_library

    with pytest.raises(stillgraph.StillgraphError, match=r"in a library.*\n.*hook\('strided_library.step'\)"):
        stillgraph.export(strided_library.step, (X,), path)


class Prompted(nn.Module):
    def forward(self, points):
        return points * 2, points.sum(1)


def test_a_script_with_an_old_opset_runs(path):
    axes = {"x": {0: "batch"}}
    with stillgraph.static_export(), pytest.warns(match="The file has opset 14"):
        torch.onnx.export(Prompted(), torch.ones(1, 3), path, input_names=["x"], dynamic_axes=axes, opset_version=11)
    assert onnx.load(path).opset_import[0].version == 14


def test_a_scripts_own_check_runs(path):
    points, axes = torch.rand(1, 5, 2), {"points": {1: "count"}}
    with stillgraph.static_export(capacity={"count": 8}):
        with pytest.warns(match=r"also takes count.*outputs = model\(points\)"):
            torch.onnx.export(Prompted(), points, path, input_names=["points"], dynamic_axes=axes, dynamo=False)
        doubled, total = ort.InferenceSession(path).run(None, {"points": points.numpy()})
    np.testing.assert_allclose(doubled, points * 2)
    np.testing.assert_allclose(total, points.sum(1), rtol=1e-6)
    with pytest.raises(ValueError, match="count"):
        ort.InferenceSession(path).run(None, {"points": points.numpy()})
