import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import judge

import stillgraph
from stillgraph._base import progress
from stillgraph.rewrites import manager


def test_stages_and_summary(cli):
    done = cli("export net:Net -o out/net.onnx --arg most=7 --samples photos --capacity nms=60 --opset 13")
    assert done.status == 0
    assert all(stage in done.err for stage in ("capture", "rewrite", "translate", "verify", "save"))
    assert all(part in done.out for part in ("static", "requested", "models.py:", "largest error", "PASS", "2 samples"))
    assert stillgraph.load("out/net.onnx").capacities["nms_kept"] == 7


def test_from_a_shape_and_from_arrays(cli):
    assert "noise alone" in cli("export net.py:Net -o net.onnx --input 1x3x32x32:float32").out
    np.save("x.npy", np.random.default_rng(0).random((1, 3, 32, 32), np.float32))
    assert "PASS" in cli("export net.py:Net -o net.onnx --input x.npy").out


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_the_manifest_records_how_photos_are_fitted(fit, cli):
    assert cli(f"export net.py:Net -o net.onnx --input photos/b.PNG --size 32x32 --fit {fit}").status == 0
    image = {"height": 32, "width": 32, "fit": fit, "layout": "NCHW", "channels": "RGB", "range": [0, 1]}
    assert judge.File("net.onnx").manifest["image"] == image
    assert stillgraph.load("net.onnx").fit("photos/b.PNG").array[0, :, 0].any() == (fit == "stretch")


def test_hooks_from_a_file(cli):
    Path("sorter.py").write_text(
        "import torch\ndef order(x): return torch.from_numpy(x.numpy().byteswap().byteswap() * 2)\n"
        "def build(): return order"
    )
    Path("mine.py").write_text(
        "import stillgraph\n@stillgraph.hook('sorter.order')\n"
        "def doubled(original, x):\n    'Stays in torch.'\n    return x * 2"
    )
    refused = cli("export sorter.py:build -o s.onnx --input 4")
    assert refused.status == 2 and "sorter.py:2" in refused.err and "Traceback" not in refused.err
    assert "Hooks: sorter.order" in cli("export sorter.py:build -o s.onnx --input 4 --hooks mine.py").out
    listed = cli("hooks --hooks mine.py").out
    assert "mine.doubled: Stays in torch." in listed and "torchvision.ops.batched_nms" in listed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net.py:Net", "Give an example"),
        ("Net --input 3", "MODEL is hf:NAME, timm:NAME"),
        ("absent.py:Net --input 3", "does not exist"),
        ("absent:Net --input 3", "No module named 'absent'"),
        ("net.py:Other --input 3", "has no 'Other'"),
        ("torchvision:ssd300 --input 3", "ssd300_vgg16"),
        ("torchvision:resnet18 --input 3 --weights COCO", "It has IMAGENET1K_V1"),
        ("net.py:Net --input 3 --arg size=2", "unexpected keyword argument 'size'"),
        ("net.py:Net --input 3 --arg size", "NAME=VALUE"),
        ("net.py:Net --input 1x3xNx32", "--input 1x3xNx32 has the unknown dimension 'N'"),
        ("net.py:Net --input 1x3x-1x32", "unknown dimension '-1'"),
        ("net.py:Net --input 1x3x32x32:real", "no known dtype"),
        ("net.py:Net --input 1x3x99999x99999", "would take 111.8 GiB"),
        ("net.py:Net --input 1x5x32x32", "The model itself fails"),
        ("net.py:Net --input absent.jpg", "neither a file nor a shape"),
        ("net.py:Net --input photos", "is a folder"),
        ("net.py:Net --input net.py", "is not a JPEG"),
        ("net.py:Net --input cut.png", "cut.png is not a whole JPEG, PNG or WebP"),
        ("net.py:Net --input cut.npy", "cut.npy is not a whole NumPy file"),
        ("net.py:Net --input photos/a.png --weights cut.png", "cut.png is not a"),
        ("net.py:Net --input photos/a.png --weights absent.pt", "does not exist"),
        ("net.py:Net --input photos/a.png --capacity many", "N or SITE=N"),
        ("net.py:Net --input photos/a.png --capacity nsm=3", "sites: nms"),
        ("net.py:Net --input photos/a.png --size big", "HEIGHTxWIDTH"),
        ("net.py:Net --input photos/a.png --fit crop", "letterbox or stretch"),
        ("net.py:Net --input earlier.onnx", "named twice"),
    ],
)
def test_a_wrong_call_gets_one_message(line, message, cli):
    Path("earlier.onnx").write_bytes(b"earlier")
    Path("cut.png").write_bytes(Path("photos/a.png").read_bytes()[:900])
    Path("cut.npy").write_bytes(b"\x93NUMPY\x01")
    done = cli(f"export {line} -o earlier.onnx")
    assert done.status == 2 and message in done.err and "Traceback" not in done.err
    assert Path("earlier.onnx").read_bytes() == b"earlier"


def test_a_failed_check_has_status_1(cli):
    assert cli("export net.py:Net -o net.onnx --input photos/a.png --capacity 2").status == 1


def test_help_imports_nothing_heavy():
    script = "import sys\nfrom stillgraph._cli import app\napp(['--help'], standalone_mode=False)\n"
    script += "assert not {'torch', 'numpy', 'onnx', 'rich'} & set(sys.modules)"
    assert "export" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


def test_dump_and_debug(cli, monkeypatch):
    monkeypatch.delenv("STILLGRAPH_VERIFY_PASSES")
    verified = []
    monkeypatch.setattr(manager, "verify", lambda *args: verified.append(args[-1]))
    assert cli("export net.py:Net -o net.onnx --input photos/a.png --dump passes").status == 0
    assert list(Path("passes").glob("*-expand_nms.txt")) and not verified
    before = dict(os.environ)
    assert cli("export net.py:Net -o net.onnx --input photos/a.png --debug").status == 0
    assert "the pass pad_sizes" in verified and dict(os.environ) == before


def test_a_long_capture_shows_its_progress(cli, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.001)
    assert "runs of the model so far" in cli("export net.py:Net -o net.onnx --input photos/a.png").err


def test_any_photo_and_the_time_by_line(cli):
    assert (
        cli("export net.py:Net -o net.onnx --samples photos --size 32x32 --any-photo 48x64 --boxes boxes").status == 0
    )
    assert cli("verify net.py:Net net.onnx --samples photos --html report.html").status == 0
    shown = cli("inspect net.onnx --time").out
    assert "uint8[48, 64, 3]" in shown and "Time: " in shown and "models.py:" in shown.partition("Time: ")[2]
