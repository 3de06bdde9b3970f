"""The draws that verification gives both to eager and to a file.

Each depends on its coordinates alone, so a padded tensor begins as the unpadded one does. Saved references hold
eager's results on these very values: they may never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Distribution = Literal["normal", "uniform"]


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The last step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def fixed_noise(draw: int, distribution: Distribution, shape: Sequence[int]) -> NDArray[Any]:
    """`draw` counts the model's draws, from 0."""
    bits = _mixed(np.array([draw], np.uint64))
    for size in shape:
        bits = _mixed(bits[..., None] ^ np.arange(size, dtype=np.uint64))
    values = (bits >> np.uint64(40)) / 2.0**24
    if distribution == "normal":
        values = np.sqrt(-2 * np.log1p(-values)) * np.cos((bits & np.uint64(0xFFFFFF)) * (2 * np.pi / 2**24))
    return values.astype(np.float32).reshape(shape)
