"""The manual's commands, the examples and the generated pages."""

import http.client
import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.io import encode_png

import stillgraph

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run(command, folder, scripts=None):
    path = f"{scripts or sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": "" if scripts else str(EXAMPLES)}
    done = subprocess.run(["sh", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(page, folder):
    """Runs a page's commands and its Python, in a copy of the clone's examples. What installs us is left out."""
    shutil.copytree(EXAMPLES, folder / "examples", ignore=shutil.ignore_patterns("node_modules"))
    text, printed = (ROOT / page).read_text(encoding="utf-8"), ""
    blocks = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
    program = ""
    for language, stretch in itertools.groupby(blocks, key=lambda block: block[0]):
        code = "\n".join(block for _, block in stretch)
        if language == "sh":
            printed += run(re.sub(r"(?m)^pip install.*", "", code), folder)
        else:  # it may use what the page has defined before
            (folder / "page.py").write_text(program := f"{program}\n{code}")
            printed += run("python page.py", folder)
    return printed


def test_the_operator_page_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "operators.py"))
    stored = (ROOT / "docs" / "operators.md").read_text()
    assert (
        page["page"]().partition("## Operators with a rule")[2] + "\n"
        == stored.partition("## Operators with a rule")[2]
    )


def test_the_list_of_numpys_functions_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "numpy_functions.py"))["page"]()
    stored = (ROOT / "docs" / "numpy_functions.md").read_text()
    assert set(re.findall(r"`(.*?)`", page)) <= set(re.findall(r"`(.*?)`", stored))  # an older NumPy has fewer


def test_the_pages_on_the_architecture_and_the_capture_are_current():
    for file, text in runpy.run_path(str(ROOT / "docs" / "architecture.py"))["pages"]().items():
        assert text == file.read_text(encoding="utf-8")


def test_files_that_the_docs_name_exist():
    for page in ROOT.glob("docs/*.md"):
        for name in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.read_text(encoding="utf-8")):
            is_to_be_made = name.endswith("drop_double_negation.py") or name.startswith("build/")
            assert is_to_be_made or (ROOT / name).exists() or list(ROOT.glob(f"[!.]*/**/{name}")), (
                f"{page.name}: {name}"
            )


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "verdicts", "written"),
    [
        ("README.md", 2, "boxes.jpg linear.onnx"),
        ("docs/tutorial.md", 2, "boxes.jpg report.html report.xml"),
        ("docs/yolo.md", 1, "yolo.jpg"),
        ("docs/embedder.md", 1, "embedder.tier1.onnx embedder.tier2.onnx"),
        ("docs/onnx_files.md", 2, "static.onnx static_forest.onnx"),
        ("docs/models.md", 2, "resnet.onnx"),
    ],
)
def test_a_guide_ends_in_pass(page, verdicts, written, tmp_path):
    assert re.findall(r"(?m)^(PASS|FAIL|CANNOT TELL):", follow(page, tmp_path)) == ["PASS"] * verdicts
    assert all((tmp_path / name).is_file() for name in written.split())


@pytest.mark.slow
def test_javascript_finds_what_python_finds(tmp_path):
    follow("docs/javascript.md", tmp_path)
    file = stillgraph.load(tmp_path / "discs.onnx")
    for name, least in (("few", 2), ("none", 0)):
        with Image.open(tmp_path / "samples" / f"{name}.jpg") as photo:
            photo.resize((400, 300)).save(tmp_path / "photo.png")
        printed = run("node examples/javascript/main.mjs discs.onnx discs.json photo.png", tmp_path)
        found, (boxes, _, labels) = (
            list(map(json.loads, printed.splitlines())),
            file(file.fit(tmp_path / "photo.png").array),
        )
        assert len(found) >= least and [row["label"] for row in found] == labels.tolist()
        assert np.reshape([row["box"] for row in found], (-1, 4)) == pytest.approx(boxes, abs=0.01)


@pytest.mark.slow
def test_the_demo_without_a_network(tmp_path):
    printed = run(f"HF_HUB_OFFLINE=1 HF_HUB_CACHE=none python {EXAMPLES}/demo.py 2>&1", tmp_path)
    assert re.search(r"(?s)cannot be downloaded.*\nPASS:", printed) and (tmp_path / "build/demo/boxes.jpg").is_file()


@pytest.mark.slow
def test_the_examples(tmp_path):
    assert "PASS" in run(f"{EXAMPLES}/with_the_command.sh", tmp_path)
    assert "exact=True" in run(f"python {EXAMPLES}/with_the_decorator.py", tmp_path)
    assert "boxes (20, 4)" in run(f"python {EXAMPLES}/with_onnxruntime_alone.py", tmp_path)
    assert "1 passed" in run(f"pytest -p no:cacheprovider {EXAMPLES}/test_in_ci.py", tmp_path)


@pytest.mark.slow
def test_the_page_on_generating(tmp_path):
    assert follow("docs/generation.md", tmp_path).count("PASS") == 2


@pytest.mark.slow
def test_whisper_transcribes_speech_as_its_generate_does(tmp_path):
    printed = run(f"python {EXAMPLES}/transcribe.py", tmp_path)
    assert "What is the weather like today?\nThe same tokens as generate: True" in printed


@pytest.mark.slow
def test_a_trained_decoder_gives_the_tokens_of_generate(tmp_path):
    assert "The same tokens as generate: True" in run(f"python {EXAMPLES}/decode_tokens.py", tmp_path)


@pytest.mark.slow
def test_the_server_batches_requests(path):
    import serve_detector
    import zoo

    model = zoo.build("ssdlite320_mobilenet_v3_large", side=160)
    pixels = [(255 * photo).byte() for photo in zoo.photos(160)]
    stillgraph.export(model, (pixels[0][None] / 255,), path, dynamic_batch=True, verify=False)
    server = serve_detector.server_for(path, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def ask(body):
        connection = http.client.HTTPConnection(*server.server_address, timeout=60)
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else response.status

    with ThreadPoolExecutor(9) as pool:
        refused, *answers = pool.map(ask, [b"no photo", *(encode_png(x).numpy().tobytes() for x in pixels * 2)])
    server.shutdown()
    assert refused == 400 and max(answer["batch"] for answer in answers) > 1
    for answer, want in zip(answers, model([x / 255 for x in pixels]) * 2, strict=True):
        assert answer["exact"] and answer["scores"][:5] == pytest.approx(want["scores"][:5].tolist(), abs=1e-3)


def test_a_stream_from_onnxruntime_alone():
    from stream_with_onnxruntime_alone import Stream

    stream = Stream(ROOT / "tests" / "data" / "manifest-2-served.onnx")
    assert stream(np.float32([[1, 2], [3, 4]]))["output"].tolist() == [3, 7]
    assert stream(np.float32([[1], [-1]]))["output"].tolist() == [4, 6]


def test_a_clone_without_links_runs(tmp_path):
    """On Windows, git writes a small text file in the place of each."""
    for folder in ("stillgraph", "exporters", "rewrites"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for link in (path for path in (tmp_path / "stillgraph").iterdir() if path.is_symlink()):
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    assert str(tmp_path) in run("python -c 'import stillgraph.rewrites as found; print(found.__file__)'", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    """The new environment borrows our dependencies, since torch alone is gigabytes. It cannot see our stillgraph."""
    run(f"{sys.executable} -m venv --without-pip env", tmp_path)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    pip = f"{sys.executable} -m pip --python env/bin/python --quiet"
    if source == "wheel":  # from a clone without links, as on Windows
        run(
            f"git clone -q -c core.symlinks=false {ROOT} clone && {pip} wheel --no-deps ./clone && rm -rf clone",
            tmp_path,
        )
    run(f"{pip} install --no-deps {'stillgraph-*.whl' if source == 'wheel' else f'git+file://{ROOT}'}", tmp_path)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert {path.name for path in packages.iterdir() if path.is_dir() and "-info" not in path.name} == {"stillgraph"}
    command = (
        "stillgraph export torchvision:ssdlite320_mobilenet_v3_large -o ssdlite.onnx --input 1x3x320x320 --dump passes"
    )
    where = "python -c 'import stillgraph.rewrites.nms.expand_nms as m; print(m.__file__)'"
    printed = run(f"{command} && {where}", tmp_path, scripts=tmp_path / "env" / "bin")
    assert "ssdlite.onnx: static" in printed and str(packages) in printed
    assert "# ssd.py:" in next((tmp_path / "passes").glob("*-pad_sizes.txt")).read_text(encoding="utf-8")
