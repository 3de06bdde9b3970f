"""`stillgraph build`, and the folders that it writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance.toolchains import subject
from support import judge

import stillgraph


def export_scaling(**options):
    stillgraph.export(lambda x: x[x > 0.5].sort().values, (torch.rand(8),), "m.onnx", **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target qnn --chip 8gen3", "Choose from sm8650, sm8450"),
        ("--target tract", "Choose from qnn, tensorrt-rtx, openvino"),
        ("--target qnn", "exact would be false for every input"),
        ("--target openvino -o m.onnx", "is a file"),
        ("--target openvino -o theirs", "is not from an earlier build"),
        ("--target openvino --samples absent.npy", "does not exist"),
    ],
)
def test_a_wrong_call(cli, line, message):
    export_scaling()
    Path("theirs").mkdir()
    Path("theirs/manifest.json").write_text("{}")
    done = cli(f"build m.onnx -o built {line}")
    assert done.status == 2 and message in done.err and not Path("built").exists()
    assert Path("theirs/manifest.json").read_text() == "{}"


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("target", "files"), [("qnn", "model.onnx model_qnn.bin"), ("openvino", "model.bin model.xml")]
)
def test_the_post_processor_runs_from_the_built_file(cli, target, files):
    model, samples = subject("post_process")
    stillgraph.export(model, samples[0], "m.onnx", target=target)
    np.savez("scene.npz", *(x.numpy() for x in samples[1]))
    done = cli(f"build m.onnx --target {target} -o built --samples scene.npz")
    assert done.status == 0 and done.out.startswith("PASS") and "Not run" not in done.out
    assert sorted(os.listdir("built")) == ["manifest.json", *files.split()]
    os.remove("m.onnx")
    assert stillgraph.verify(model, "built", samples, derive=False).passed
    assert [len(x) for x in stillgraph.load("built")(*judge.arrays(samples[-1]))] == [0, 0, 0]

    def other(boxes, scores, labels):
        return model(boxes, scores, labels * 0)

    assert stillgraph.verify(other, "built", samples[:1], derive=False).verdict == "fail"


@pytest.mark.toolchain
def test_a_folder_holds_one_build(cli):
    export_scaling(target="tensorrt-rtx")
    Path("built").mkdir()
    Path("built/notes.txt").write_text("mine")
    assert cli("build m.onnx --target openvino -o built").status == 0
    Path("built/model.bin").write_bytes(b"other")
    with pytest.raises(stillgraph.StillgraphError, match="is not the file that was built"):
        stillgraph.load("built")
    done = cli("build m.onnx --target tensorrt-rtx --chip SM86 -o built")
    assert (
        done.status == 0
        and "NO VERDICT" in done.out
        and "Not run: model.engine, since an engine takes a GPU" in done.out
    )
    assert sorted(os.listdir("built")) == ["manifest.json", "model.bin", "model.engine", "notes.txt"]
    stored = json.loads(Path("built/manifest.json").read_text())
    assert stored["build"]["chip"] == "sm86" and stored["tensors"]["x"] == {"dtype": "float32", "shape": [8]}
    with pytest.raises(stillgraph.StillgraphError, match="cannot be run here"):
        stillgraph.load("built")


@pytest.mark.toolchain
def test_a_part_of_a_split_is_built(cli):
    conv, image = torch.nn.Conv2d(3, 2, 3), torch.rand(1, 3, 8, 8)
    stillgraph.export(lambda x: (y := conv(x))[y > 0], (image,), "m.onnx", target="openvino", split=True)
    done = cli("build m.device.onnx --target openvino -o built")
    assert done.status == 0 and done.out.startswith("PASS")
    assert json.loads(Path("built/manifest.json").read_text()).keys() == {"tensors", "build"}
    assert "has no stillgraph manifest" in cli("build m.host.onnx --target openvino -o other").err
