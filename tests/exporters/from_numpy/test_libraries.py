"""The hooks for OpenCV and SciPy, and the functions in C that have none."""

import cv2
import numpy as np
import pytest
import scipy.ndimage
import torch
from cv2 import cvtColor
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from support import judge

import stillgraph
from stillgraph.exporters.from_numpy import pictures
from stillgraph.exporters.from_torch.hooks import registry

RANDOM = np.random.default_rng(0)


def photos(*shape, dtype=np.uint8):
    return [((RANDOM.random(shape) * (256 if dtype == np.uint8 else 1)).astype(dtype),) for _ in range(2)]


@pytest.mark.parametrize("shape", [(36, 48, 3), (37, 23), (24, 40, 2)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_resize_gives_opencvs_levels(shape, dtype, tmp_path):
    def model(photo):
        sizes = [(17, 13), (61, 50), (shape[1] // 2, shape[0] // 2), (70, 9)]
        ways = (cv2.INTER_LINEAR, cv2.INTER_NEAREST, cv2.INTER_AREA)
        resized = [cv2.resize(photo, size, interpolation=way) for size in sizes for way in ways]
        return resized, cv2.resize(photo, None, fx=0.7, fy=1.3), cv2.resize(photo, shape[1::-1])

    judge.check(model, photos(*shape, dtype=dtype), tmp_path / "m.onnx", verify=False)


def test_a_crop_that_the_data_decides_is_resized(tmp_path):
    def model(photo, box):
        left, top, right, bottom = box.astype(int)
        return cv2.resize(photo[top:bottom, left:right], (12, 10))

    boxes = [[3.5, 2, 30, 25], [0, 0, 24, 20], [5, 5, 8, 7], [1, 1, 13, 11]]
    judge.check(model, [(photos(30, 40, 3)[0][0], np.array(box, float)) for box in boxes], tmp_path / "m.onnx")


def test_a_build_that_rounds_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_ONE", 2047)
    with pytest.raises(stillgraph.StillgraphError, match="rounds otherwise"):
        stillgraph.export(lambda photo: cv2.resize(photo, (7, 5)), photos(11, 19, 3)[0], tmp_path / "m.onnx")


def test_colours(tmp_path):
    def model(photo):
        chosen = [(getattr(cv2, f"COLOR_{name}"), takes[0]) for name, (takes, _) in pictures.CONVERSIONS.items()]
        return [cvtColor(photo[..., :channels].copy(), code) for code, channels in chosen]

    judge.check(model, photos(40, 50, 4), tmp_path / "m.onnx", verify=False)


def test_borders(tmp_path):
    def model(photo):
        kinds = [cv2.copyMakeBorder(photo, 1, 9, 0, 7, kind) for kind in range(5)]
        return kinds, [cv2.copyMakeBorder(photo, 2, 0, 1, 1, 0, value=x) for x in (114, (1, 2.5, 300), (9, 9, 9))]

    judge.check(model, photos(4, 5, 3), tmp_path / "m.onnx")


def test_nms_boxes(tmp_path):
    def model(boxes, scores):
        return boxes[np.array(cv2.dnn.NMSBoxes(boxes, scores, 0.3, 0.4), int).flatten()]

    samples = [
        (RANDOM.integers(1, 7, (40, 4)) * 1.0, np.float32(RANDOM.integers(0, top, 40) / 10)) for top in (9, 9, 9, 3)
    ]
    judge.check(model, samples, tmp_path / "m.onnx")


def assigned(costs, rows, columns):
    return linear_sum_assignment(costs[rows][:, columns])


def test_an_assignment_makes_scipys_choice_among_ties(tmp_path):
    def sample(levels, share):
        costs = RANDOM.integers(0, levels, (7, 9)).astype(float)
        return np.where(RANDOM.random((7, 9)) < share, np.inf, costs), RANDOM.random(7) < 0.8, RANDOM.random(9) < 0.6

    samples = [sample(levels, share) for share in (0, 0.6) for levels in (1000, 1, 2, 3) for _ in range(25)]
    samples += [(samples[0][0], np.zeros(7, bool), samples[0][2]), (samples[0][0] * np.nan, *samples[0][1:])]
    judge.check(assigned, samples, tmp_path / "m.onnx")


def test_an_assignment_past_its_capacity_is_flagged(tmp_path):
    easy, hard = (1 - np.eye(8), np.ones(8, bool), np.ones(8, bool)), np.outer(np.arange(8.0), np.arange(8))
    stillgraph.export(assigned, easy, tmp_path / "m.onnx", capacity={"assignment": 9})
    with pytest.raises(stillgraph.InexactError, match="steps of an assignment"):
        stillgraph.load(tmp_path / "m.onnx")(hard, *easy[1:])


def test_softmax_expit_and_distances(tmp_path):
    def model(x, keep):
        rows = x.numpy()[keep.numpy()]
        metrics = ("euclidean", "sqeuclidean", "cityblock", "cosine")
        return softmax(rows, axis=1), expit(rows), expit(x), [cdist(rows, x.numpy(), metric) for metric in metrics]

    judge.check(model, judge.filtered_samples(), tmp_path / "m.onnx")


def test_what_is_only_drawn_or_saved_is_left_out(tmp_path):
    def model(photo):
        preview = cv2.GaussianBlur(photo, (3, 3), 0)
        canvas = photo.copy()
        cv2.rectangle(canvas, (1, 1), (int(photo[0, 0, 0]), 5), (0, 255, 0))
        Image.fromarray(preview).save(tmp_path / "preview.png")
        cv2.imwrite(str(tmp_path / "boxes.png"), canvas)
        return photo[photo > 200]

    judge.check(model, photos(8, 8, 3), tmp_path / "m.onnx")


def drawn_on(photo):
    canvas = photo.copy()
    cv2.rectangle(canvas, (1, 1), (4, 5), 255)
    return canvas


def compared_with_none(photo):
    return photo if cv2.HoughLines(photo, 1, 1, 1000) is None else photo * 2


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda photo: cv2.GaussianBlur(photo, (3, 3), 0), "stillgraph.hook('cv2.GaussianBlur')"),
        (lambda photo: cv2.resize(photo, (5, 5), interpolation=cv2.INTER_CUBIC), "stillgraph.hook('cv2.resize')"),
        (lambda photo: scipy.ndimage.label(photo)[0], "stillgraph.hook("),
        (drawn_on, "It may write to its array"),
        (compared_with_none, "cv2.HoughLines"),
    ],
)
def test_a_function_in_c_on_which_the_result_depends_is_refused(model, words, tmp_path):
    with pytest.raises(stillgraph.StillgraphError) as refusal:
        stillgraph.export(model, photos(8, 8)[0], tmp_path / "m.onnx")
    assert words in str(refusal.value) and "test_libraries.py" in str(refusal.value)


def test_a_hook_reaches_a_function_in_c_under_any_name(tmp_path, monkeypatch):
    from cv2 import flip

    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    stillgraph.hook("cv2.flip")(lambda original, src, code: src[:, ::-1].copy())
    judge.check(lambda photo: torch.from_numpy(flip(photo, 1)), photos(4, 5), tmp_path / "m.onnx")
