"""A near threshold or a tie in NumPy is excused as it is in torch, and nothing else is."""

import numpy as np
import pytest

import stillgraph

NEAR = np.float32([0.1, 0.7, 0.30000004, 0.9])


def verdict(tmp_path, exported, reference, x):
    """The file is of another function, as if its runtime rounded otherwise."""
    stillgraph.export(exported, (x,), tmp_path / "m.onnx", verify=False)
    return stillgraph.verify(reference, tmp_path / "m.onnx", [(x,)], derive=False).verdict


def in_a_loop(x, limit=0.3):
    return np.array([k for k in range(4) if x[k] > limit])


@pytest.mark.parametrize(
    ("exported", "reference", "x"),
    [
        (lambda x: x[x > 0.3000001], lambda x: x[x > 0.3], NEAR),
        (lambda x: x[x > 0.3000001], lambda x: x[np.less(0.3, np.array(x))], NEAR),
        (lambda x: in_a_loop(x, 0.3000001), in_a_loop, NEAR),
        (lambda x: (x - 1e-6).astype(int), lambda x: x.astype(int), np.float32([1.5, 3.0000002])),
        (lambda x: np.floor(x - 1e-6), lambda x: np.floor(x), np.float32([1.5, 3.0000002])),
        (lambda x: np.argsort(x + np.float32([1e-7, 0])), lambda x: x.argsort(), np.float32([0.3, 0.30000004])),
        (
            lambda x: x[[(x + np.float32([1e-7, 0])).argmax()]] * 0 + [0],
            lambda x: x[:1] * 0 + [x.argmax()],
            np.float32([0.3, 0.30000004]),
        ),
    ],
)
def test_a_near_decision_is_excused(exported, reference, x, tmp_path):
    assert verdict(tmp_path, exported, reference, x) == "pass"


def test_ties_of_an_unstable_sort_and_the_order_of_a_partition_are_open(tmp_path):
    x = np.random.default_rng(0).integers(0, 4, 500).astype(np.float32)
    model = lambda x: (np.argsort(x), np.argpartition(-x, 50)[:50])  # noqa: E731
    assert verdict(tmp_path, model, model, x) == "pass"


@pytest.mark.parametrize(
    ("exported", "reference", "x"),
    [
        (lambda x: x[x > 0.31], lambda x: x[x > 0.299], NEAR),
        (lambda x: x[x >= 0.5], lambda x: x[x > 0.5], np.float32([0.5, 0.7])),
        (lambda x: (-x).argsort()[::-1], lambda x: x.argsort(kind="stable"), np.float32([1, 1, 2])),
    ],
)
def test_no_more_is_excused(exported, reference, x, tmp_path):
    assert verdict(tmp_path, exported, reference, x) == "fail"
