"""What users stored with a release opens in every later one. Never regenerate the files in tests/data."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import stillgraph
from stillgraph._tools.inspection import inspect_file

DATA = Path(__file__).parent / "data"


def test_a_file_with_manifest_1():
    run = stillgraph.load(DATA / "manifest-1.onnx")
    outputs = run(np.float32([0.9, 0.1, 0.7, 0.2]))
    assert (outputs.names, outputs["kept"].tolist(), outputs.needed) == (
        ["kept"],
        [np.float32(0.9), np.float32(0.7)],
        {"mask": 2},
    )
    with pytest.raises(stillgraph.InexactError, match=r"mask \(model.py:2\) has a capacity of 3"):
        run(np.ones(4, np.float32))


def test_a_file_with_manifest_2_and_its_reference():
    run = stillgraph.load(DATA / "manifest-2.onnx")
    noise = {"noise_0": np.float32([0.5, 0]), "noise_1": np.float32([0.5, 0.25])}
    assert run(np.float32([1, 2]), **noise)[0].tolist() == [0.75, 0.5]
    assert stillgraph.verify(DATA / "reference-1-noise.zip", DATA / "manifest-2.onnx").passed


def test_a_file_with_a_varying_axis_a_batch_state_and_a_tier():
    run = stillgraph.load(DATA / "manifest-2-served.onnx")
    assert run.capacities == {"n": 4, "stream": 0}
    assert [total.tolist() for (total,) in run([np.float32([1, 2]), np.float32([3])])] == [[3], [3]]
    assert [total.tolist() for (total,) in run(np.ones((2, 4), np.float32))] == [[7], [7]]


def test_a_file_with_manifest_3():
    run = stillgraph.load(DATA / "manifest-3.onnx")
    assert [run(np.float32(x))["kept"] for x in ([1, 0, 0], [0, 0, 0])] == [[1], None]


def test_a_file_in_int8():
    (scores,) = stillgraph.load(DATA / "manifest-1-int8.onnx")(np.ones((1, 16), np.float32))
    weights = np.sin(np.arange(64)).reshape(16, 4)
    np.testing.assert_allclose(scores, weights.sum(0, keepdims=True), atol=0.05)
    assert "Precision: int8, agreement 1.000" in inspect_file(DATA / "manifest-1-int8.onnx", None, False).text


def test_reference_1():
    report = stillgraph.verify(DATA / "reference-1.zip", DATA / "manifest-1.onnx")
    assert report.passed and len(report.samples) == 6


def test_report_1():
    report = stillgraph.Report.from_json((DATA / "report-1.json").read_text())
    assert (report.verdict, report.outputs[0].name, report.limits[0].capacity) == ("pass", "kept", 3)
    stored, written = json.loads((DATA / "report-1.json").read_text()), json.loads(report.to_json())
    assert stored.keys() <= written.keys() and stored["samples"][0].keys() <= written["samples"][0].keys()


def with_manifest(edit, path):
    model = onnx.load(DATA / "manifest-1.onnx")
    model.metadata_props[0].value = json.dumps(edit(json.loads(model.metadata_props[0].value)))
    onnx.save(model, path)
    return path


def test_only_the_contracts_keys_are_needed_and_others_are_ignored(path):
    def least(manifest):
        kept = {key: manifest[key] for key in ("format", "exact", "needed", "outputs")}
        return kept | {"limits": [{"site": "mask", "capacity": 3, "later": 1}], "later": 2}

    assert stillgraph.load(with_manifest(least, path))(np.zeros(4, np.float32)).exact


def test_later_formats_ask_for_an_upgrade(path, tmp_path):
    with zipfile.ZipFile(tmp_path / "later.zip", "w") as archive:
        archive.writestr("reference.json", '{"format": 2}')
    for read in (
        lambda: stillgraph.load(with_manifest(lambda manifest: manifest | {"format": 5}, path)),
        lambda: stillgraph.verify(tmp_path / "later.zip", DATA / "manifest-1.onnx"),
        lambda: stillgraph.Report.from_json('{"format": 2}'),
    ):
        with pytest.raises(stillgraph.StillgraphError, match="Upgrade stillgraph"):
            read()


def test_a_file_with_a_written_argument():
    outputs = stillgraph.load(DATA / "manifest-1-written.onnx")(np.float32([1, -2]), np.float32([10, 20]))
    assert [x.tolist() for x in outputs] == [29] and outputs.written["total"].tolist() == [11, 18]


def test_a_file_that_generates():
    tokens = stillgraph.load(DATA / "manifest-4.onnx").generate([[5, 9, 7]], max_new_tokens=5)
    assert tokens.tolist() == [[5, 9, 7, 12, 22, 22, 22, 0]]
