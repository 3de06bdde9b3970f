"""What a stranger reads: the summary, the help, the picture and the manifest as JSON."""

import json
import os
import re
import subprocess
import sys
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
    assert "rows=3:64:256" in str(stillgraph.export(torch.nn.Linear(8, 8), (torch.ones(3, 8),), path, **options))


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
