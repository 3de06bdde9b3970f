"""A file that fits the photo itself gives what `fit` and the model give."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import judge

import stillgraph
from stillgraph._runtime.images import ImageSpec, fit_photo, read_photo

EXAMPLE = torch.rand(1, 3, 24, 32, generator=torch.Generator().manual_seed(0))
LARGEST = (90, 130)


def photo_of(height, width):
    return np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)


def detector(image, gain=None):
    rows = image[0, :, 12, 10:22].reshape(-1, 6) * 40 - 4
    return {"boxes": rows[rows[:, 5] > 12], "image": image if gain is None else image * gain}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "model.onnx"
    stillgraph.export(detector, (EXAMPLE,), path, any_photo=LARGEST, boxes=("boxes",))
    return path


@pytest.mark.parametrize("size", [(24, 32), (90, 130), (90, 7), (3, 130), (1, 1), (11, 13), (50, 64), (89, 31)])
def test_it_is_fit_and_then_the_model(size, exported):
    photo = photo_of(*size)
    fitted = fit_photo(read_photo(photo), ImageSpec(24, 32))
    want, got = detector(torch.from_numpy(fitted.array)), stillgraph.load(exported)(photo)
    np.testing.assert_allclose(got["image"], want["image"], atol=1e-6)
    np.testing.assert_allclose(got["boxes"][:, :4], fitted.boxes_to_photo(want["boxes"][:, :4]), atol=1e-3)
    np.testing.assert_allclose(got["boxes"][:, 4:], want["boxes"][:, 4:], atol=1e-4)


def test_the_file_is_static_and_takes_bytes(exported):
    judge.assert_static(exported)
    inputs = [(x.name, x.type, x.shape) for x in judge.File(exported).session.get_inputs()]
    assert inputs == [
        ("photo", "tensor(uint8)", [90, 130, 3]),
        *((x, "tensor(int64)", [1]) for x in ("height", "width")),
    ]


def test_verify_takes_the_model_as_it_is(exported, tmp_path):
    Image.fromarray(photo_of(200, 100)).save(tmp_path / "large.png")
    samples = [photo_of(40, 70), tmp_path / "large.png", (EXAMPLE,)]
    assert stillgraph.verify(detector, exported, samples).passed
    assert stillgraph.verify(lambda image: detector(image * 0.9), exported, samples).verdict == "fail"


def test_a_larger_photo_is_refused_and_fit_shrinks_it(exported):
    run = stillgraph.load(exported)
    with pytest.raises(stillgraph.StillgraphError, match="height has 180 entries"):
        run(photo_of(180, 100))
    fitted = run.fit(photo_of(180, 100))
    assert fitted.array.shape == (90, 50, 3) and run(fitted.array).exact
    assert fitted.boxes_to_photo([[0, 0, 50, 90]]).tolist() == [[0, 0, 100, 180]]
    with pytest.raises(stillgraph.InexactError, match="no pixels"):
        run(photo_of(0, 5))


def test_other_inputs_names_and_tiers(path):
    options = {"output_names": ["found"], "boxes": "found", "capacity": {"height": (30, 90), "width": (40, 130)}}
    result = stillgraph.export(detector, (EXAMPLE, torch.tensor(2.0)), path, any_photo=LARGEST, **options)
    run = stillgraph.load(path)
    assert run.input_names == ["photo", "gain"] and len(result.tiers) == 1
    assert [run(photo_of(n, 20), np.float32(2))["image"].shape for n in (20, 80)] == [(1, 3, 24, 32)] * 2


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (EXAMPLE, {"any_photo": 1080}, "largest height and width"),
        (EXAMPLE, {"boxes": ("boxes",)}, "needs any_photo"),
        (EXAMPLE, {"any_photo": LARGEST, "boxes": ("box",)}, "the example's outputs are boxes, image"),
        (EXAMPLE, {"any_photo": (20, 20)}, "less than the example's 24 by 32"),
        (EXAMPLE, {"any_photo": LARGEST, "dynamic_batch": True}, "one photo"),
        (EXAMPLE * 255, {"any_photo": LARGEST}, "normalise it inside the model"),
        (EXAMPLE.repeat(2, 1, 1, 1), {"any_photo": LARGEST}, r"got float32\[2, 3, 24, 32\]"),
    ],
)
def test_a_wrong_call(example, options, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(detector, (example,), path, **options)
