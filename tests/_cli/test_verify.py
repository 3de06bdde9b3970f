import os
import shutil
import subprocess
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import stillgraph

HOSTILE = "<script>x</script> | *a* [b]\x1b[31m&.png".replace("/", "")


def test_exit_status(exported):
    assert exported("verify net.py:Net net.onnx --samples photos").status == 0
    assert exported("verify net.py:Net net.onnx --samples photos --arg overlap=0.1").status == 1
    assert exported("verify net.py:Net net.onnx").status == 2
    Image.new("RGB", (32, 32)).save("black.png")
    assert exported("verify net.py:Net net.onnx --samples black.png").status == 3
    assert exported("verify net.py:Net net.onnx --samples black.png --require-coverage").status == 1


def test_reports_keep_users_text_as_text(exported):
    shutil.copy("photos/a.png", f"photos/{HOSTILE}")
    done = exported(
        "verify net.py:Net net.onnx --samples photos --arg most=5 "
        "--json r.json --junit r.xml --markdown r.md --html r.html"
    )
    assert done.status == 1 and "\x1b" not in done.out and "[b]\\x1b[31m" in done.out

    report = stillgraph.Report.from_json(Path("r.json").read_text())
    assert (
        report.samples[0].name == HOSTILE
        and report.verdict == "fail"
        and report.to_json() == Path("r.json").read_text()
    )
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert suite[0].get("name").startswith("<script>") and suite[0].find("failure") is not None
    assert int(suite.get("failures")) == sum(sample.status == "fail" for sample in report.samples) + 1
    assert r"\<script\>x\<script\> \| \*a\*" in Path("r.md").read_text()
    assert "<script>" not in Path("r.html").read_text()


def test_a_saved_reference_judges_files_alone(exported):
    assert exported("verify net.py:Net net.onnx --samples photos --save-reference ref.zip").status == 0
    with zipfile.ZipFile("ref.zip") as archive:
        assert {Path(name).suffix for name in archive.namelist()} == {".npy", ".json"}
    assert exported("export net.py:Net -o other.onnx --input photos/a.png --arg overlap=0.1").status == 0
    Path("net.py").unlink()
    assert exported("verify ref.zip net.onnx").status == 0
    assert exported("verify ref.zip other.onnx").status == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify net.py:Net cut.onnx --samples photos", "not a whole ONNX file"),
        ("verify net.py:Net photos/a.png --samples photos", "not a whole ONNX file"),
        ("verify net.py:Net net.onnx --samples empty", "holds no sample"),
        ("verify net.py:Net net.onnx --samples photos --provider npu", "no provider"),
        ("verify net.py:Net net.onnx --samples photos --json net.onnx", "named twice"),
        ("verify net.py:Net net.onnx --samples photos --tolerance 5", "between 0 and 1"),
        ("verify cut.zip net.onnx", "not a whole saved reference"),
        ("verify cut.onnx net.onnx --samples photos", "not a whole ONNX file"),
        ("inspect cut.onnx", "not a whole ONNX file"),
        ("inspect nothing.onnx", "not a whole ONNX file"),
        ("diff net.onnx absent.onnx", "does not exist"),
    ],
)
def test_bad_input(line, message, exported):
    Path("empty").mkdir()
    Path("nothing.onnx").touch()
    for name in ("cut.onnx", "cut.zip"):
        Path(name).write_bytes(Path("net.onnx").read_bytes()[:3000])
    done = exported(line)
    assert done.status == 2 and message in done.err


@pytest.mark.slow
def test_the_page_in_a_browser(exported):
    exported("verify net.py:Net net.onnx --samples photos --arg overlap=0.1 --html r.html")
    page = Path("r.html").read_text()
    assert "http" not in page.replace("data:image", "").split("base64")[0] and "src=" not in page
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    quiet += " --disable-component-update --disable-sync"
    browser = shutil.which("chromium") or shutil.which("google-chrome") or "chromium"
    command = [
        browser,
        "--headless",
        *quiet.split(),
        "--user-data-dir=profile",
        "--window-size=1100,4800",
        "--screenshot=page.png",
    ]
    subprocess.run(
        [*command, *["--no-sandbox"] * (os.geteuid() == 0), Path("r.html").resolve().as_uri()],
        check=True,
        timeout=120,
    )
    pixels = np.asarray(Image.open("page.png").convert("RGB"))
    verdict, bars, eager, file = (
        (0xCF, 0x22, 0x2E),
        (0x3B, 0x82, 0xC4),
        (0x00, 0xD0, 0xFF),
        (0xFF, 0x95, 0x00),
    )
    for colour in (verdict, bars, eager, file):
        assert (pixels == colour).all(axis=2).sum() > 300, colour


@pytest.mark.parametrize("victim", ["net.py", "helper.py", "photos/a.png", "net.onnx", "net.onnx.data", "link"])
def test_a_report_does_not_replace_an_input(victim, cli, tmp_path):
    (tmp_path / "helper.py").write_text("from support.models import TinyDetector as Net\n")
    (tmp_path / "net.py").write_text("from helper import Net\n")
    (tmp_path / "link").symlink_to("net.py")
    assert cli("export net.py:Net -o net.onnx --input photos/a.png --external-data").status == 0
    before = (tmp_path / victim).read_bytes()
    lines = [f"verify net.py:Net net.onnx --samples photos --json {victim}"]
    lines += [
        f"inspect net.onnx --csv {victim}" if "onnx" in victim else f"export net.py:Net --samples photos -o {victim}"
    ]
    for line in lines:
        ended = cli(line)
        assert ended.status == 2 and "would destroy" in ended.err
    assert (tmp_path / victim).read_bytes() == before


def test_a_special_file_is_not_replaced(exported, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for line in (
        "verify net.py:Net net.onnx --samples photos --html pipe",
        "export net.py:Net --samples photos -o pipe",
    ):
        ended = exported(line)
        assert ended.status == 2 and "a pipe" in ended.err
    assert (tmp_path / "pipe").is_fifo()
