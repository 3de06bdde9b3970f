"""A count from the data beside a NumPy scalar has NumPy's type, and its rounding."""

import numpy as np
import pytest
import torch
from support import judge

RATIO = np.float32(0.7)


@pytest.mark.parametrize(
    "number",
    [
        lambda n: int(n * RATIO),
        lambda n: int(RATIO * n * 10),
        lambda n: int(n * np.float64(0.7)),
        lambda n: int(n / np.float32(0.1)),
        lambda n: int((n + np.int64(0)) * RATIO),
        lambda n: int(n * 0.1 * np.float32(7)),
        lambda n: int(n * RATIO >= 7),
        lambda n: int(isinstance(n * RATIO, float)),
        lambda n: int(n * np.int32(3) * RATIO),
    ],
)
def test_arithmetic(number, path):
    samples = [(torch.arange(20) < count,) for count in (5, 0, 1, 3, 10, 20)]
    judge.check(lambda keep: keep + number(len(keep[keep])), samples, path)
