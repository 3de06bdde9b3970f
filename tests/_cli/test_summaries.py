"""What a stranger reads: the summary, the help, the picture and the manifest as JSON."""

import json
import os
import re
import subprocess
import sys
from fractions import Fraction
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor

import stillgraph
from stillgraph._verification.reports.gallery import COLOURS


def test_a_summary_starts_with_the_verdict_and_ends_with_the_next_step(cli):
    lines = cli("export net.py:Net -o net.onnx --samples photos").out.splitlines()
    assert lines[0].startswith("PASS: the file matches eager on 2 samples") and lines[-1].startswith("Next: run it")
    assert not any(line.startswith("Hooks") for line in lines)
    lines = cli("export net.py:Net -o net.onnx --samples photos --no-verify").out.splitlines()
    assert lines[0].startswith("NO VERDICT") and lines[-1].startswith("Next: check it")


def test_an_input_that_was_not_compared_shows_no_errors(path):
    summary = str(stillgraph.export(lambda x: x[x > -9], (torch.empty(50, device="meta"),), path, capacity=4))
    assert summary.startswith("CANNOT TELL") and "largest error" not in summary and "--samples" in summary


def test_outputs_have_the_names_of_the_file(path):
    summary = str(stillgraph.export(lambda x: {"own": x + 1}, (torch.ones(3),), path, output_names=["given"]))
    assert re.search(r"given +float32", summary) and "own" not in summary


def test_advice_on_cost_keeps_the_largest_tier(path):
    options = {"dynamic_axes": {"input": {0: "rows"}}, "capacity": {"rows": (32, 64, 256)}}
    samples = [(torch.ones(rows, 8),) for rows in (7, 200)]
    summary = str(stillgraph.export(torch.nn.Linear(8, 800), (torch.ones(3, 8),), path, samples=samples, **options))
    assert "rows=8:64:256" in summary and "Weights: model.onnx.data" in summary


def test_a_missing_tier_is_in_the_verdict(cli):
    Path("kept.py").write_text("def build():\n    return lambda x: x[x > 0.5] * 2\n")
    assert cli("export kept.py:build -o k.onnx --input photos/a.png --capacity mask=8:3072").status == 0
    Path("k.tier1.onnx").unlink()
    done = cli("verify kept.py:build k.onnx --samples photos --require-coverage")
    assert done.status == 1 and "a smaller tier is missing" in done.out and "Next: no input differs" in done.out


def test_a_newcomers_mistakes_are_named(cli):
    assert "without --weights" in cli("export net.py:Net -o net.onnx --samples photos").err
    torch.save({"model": {}, "ratio": Fraction(1, 2)}, "last.pt")
    assert "object of fractions.Fraction" in cli("export net.py:Net -o n.onnx --samples photos --weights last.pt").err
    Path("inner.py").write_text("from .net import Net\n")
    assert "package.module:factory" in cli("export inner.py:Net -o n.onnx --samples photos").err


def test_the_version_and_the_groups_of_options(cli):
    assert cli("--version").out == f"stillgraph {metadata.version('stillgraph')}\n"
    for command in ("export", "verify"):
        arguments, _, groups = cli(f"{command} --help").out.partition("The model:")
        assert "--" not in arguments and "The check:" in groups


def test_the_picture_has_both_sides_boxes(exported):
    for command in ("export net.py:Net -o net.onnx", "verify net.py:Net net.onnx"):
        assert exported(f"{command} --samples photos --picture boxes.png").status == 0
        halves = np.array_split(np.asarray(Image.open("boxes.png")), 2)
        for half, colour in zip(halves, COLOURS.values(), strict=True):
            assert (half == ImageColor.getrgb(colour)).all(-1).sum() > 500
        Path("boxes.png").unlink()
    assert exported("export net.py:Net -o net.onnx --samples photos --picture photos/a.png").status == 2


def test_the_manifest_as_json(exported):
    manifest = json.loads(exported("inspect net.onnx --json").out)
    assert manifest["tensors"][manifest["exact"]]["dtype"] == "bool"
    run = stillgraph.load("net.onnx")
    assert [output["name"] for output in manifest["outputs"]] == list(run(run.fit("photos/a.png").array).names)


def test_inputs_by_name_in_any_order(cli):
    Path("two.py").write_text("def build():\n    return lambda x, ids: x[ids]\n")
    assert cli("export two.py:build -o two.onnx --input ids=2:int64 --input x=50").status == 0
    assert stillgraph.load("two.onnx")(np.arange(50, dtype=np.float32), np.int64([7, 1]))[0].tolist() == [7, 1]
    assert cli("export two.py:build -o two.onnx --input y=2 --input x=50").status == 2


def test_a_name_that_the_console_cannot_write(exported):
    os.rename("net.onnx", "模型.onnx")
    command = [sys.executable, "-m", "stillgraph", "inspect", "模型.onnx"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0 and b"Static: yes" in done.stdout
