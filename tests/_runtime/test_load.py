import collections
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import judge
from support.models import TinyDetector, images

import stillgraph


def test_trimmed_outputs_by_position_and_name(path):
    model, (image,) = TinyDetector(), images()[1]
    stillgraph.export(model, images()[0], path)
    run = stillgraph.load(path)
    boxes, scores, labels = outputs = run(image.numpy())
    np.testing.assert_array_equal(labels, model(image)["labels"])
    assert outputs["boxes"] is boxes and outputs.names == ["boxes", "scores", "labels"] and outputs.exact
    np.testing.assert_array_equal(run(image=image.numpy())[1], scores)


def test_load_inspect_and_references_import_no_torch(path, tmp_path):
    stillgraph.export(TinyDetector(), images()[0], path)
    assert stillgraph.verify(TinyDetector(), path, images(), save_reference=tmp_path / "reference.zip")
    script = f"""
import sys, numpy as np, stillgraph
from stillgraph._cli import app
path = {str(path)!r}
run = stillgraph.load(path)
assert run(run.fit(np.zeros((20, 40, 3), np.uint8)).array)[0].shape == (0, 4)
assert app(["inspect", path], standalone_mode=False) == 0
assert app(["diff", path, path], standalone_mode=False) == 0
assert app(["verify", {str(tmp_path / "reference.zip")!r}, path], standalone_mode=False) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_happens_when_exact_is_false(path):
    stillgraph.export(lambda x: x[x > 0], (torch.tensor([1.0, 0, 0]),), path, capacity=2)
    crowded = np.float32([1, 2, 3])
    with pytest.raises(stillgraph.InexactError, match=r"capacity=\{'mask': 6\}"):
        stillgraph.load(path)(crowded)
    with pytest.warns(RuntimeWarning, match="needs 3"):
        assert stillgraph.load(path, on_inexact="warn")(crowded)[0].tolist() == [1, 2]
    assert not stillgraph.load(path, on_inexact="return")(crowded).exact


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((), "takes the inputs x"),
        ((np.ones(3),), r"float32\[3\], but got float64\[3\]"),
        ((np.ones(4, "f"),), r"got float32\[4\]"),
    ],
)
def test_wrong_inputs(arrays, message, path):
    stillgraph.export(lambda x: x + 1, (torch.ones(3),), path)
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.load(path)(*arrays)


@dataclasses.dataclass
class Found:
    rows: torch.Tensor
    note: str = "text"


def test_names_order_and_shared_counts(path):
    Pair = collections.namedtuple("Pair", "left right")

    def model(x, *, masks):
        kept = x[masks["a"]]
        return (
            [{"boxes": kept}, {"boxes": x}],
            Pair(kept.T, x[masks["b"]]),
            x.max(0),
            Found(kept * 2),
            x.sum(),
        )

    (x, a), (_, b) = judge.filtered_samples()[:2]
    stillgraph.export(model, (x,), path, kwargs={"masks": {"a": a, "b": b}})
    file = judge.File(path)
    assert [value.name for value in file.session.get_inputs()] == ["x", "a", "b"]
    assert [(output["name"], output["counts"]) for output in file.manifest["outputs"]] == [
        ("boxes_0", ["count_0", None]),
        ("boxes_1", [None, None]),
        ("left", [None, "count_0"]),
        ("right", ["count_1", None]),
        ("values", [None]),
        ("indices", [None]),
        ("rows", ["count_0", None]),
        ("output", []),
    ]
    assert [(v.name, v.shape) for v in file.session.get_outputs()[-4:]] == [
        ("count_0", [1]),
        ("count_1", [1]),
        ("exact", []),
        ("needed", [3]),
    ]


def test_a_photo_is_fitted_and_its_boxes_mapped_back(path):
    stillgraph.export(TinyDetector(), images()[0], path)
    fitted = stillgraph.load(path).fit(Image.new("RGB", (200, 100), "red"))
    assert fitted.array.shape == (1, 3, 32, 32)
    np.testing.assert_allclose(fitted.array[0, 0, :, 0], [0] * 8 + [1] * 16 + [0] * 8, atol=1e-6)
    np.testing.assert_allclose(
        fitted.boxes_to_photo([[0, 0, 32, 32], [8, 12, 16, 16]]), [[0, 0, 200, 100], [50, 25, 100, 50]]
    )
