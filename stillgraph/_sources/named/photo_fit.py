"""Finds out how a library prepares a photo, by trying it. `fit` can then do the same without that library."""

from __future__ import annotations

import dataclasses

import numpy as np
from PIL import Image

from stillgraph._base.manifest import Array
from stillgraph._runtime.images import ImageSpec, fit_photo
from stillgraph._sources.named.model import NamedModel

_HEIGHT, _WIDTH = 480, 1200
_MOST_DIFFERENCE = 0.01  # of the mean pixel, from 0 to 1


def spec_of(named: NamedModel, size: tuple[int, int]) -> ImageSpec:
    """Its `fit` is "processor" where none of ours gives the same."""

    def prepared(pixels: Array) -> Array:
        photo = Image.fromarray((np.broadcast_to(pixels, (_HEIGHT, _WIDTH, 3)) * 255).round().astype(np.uint8))
        return np.asarray(named.prepare(photo, size)[0][0], np.float64)

    unknown, (middle, centre) = ImageSpec(*size, "processor"), (side // 2 for side in size)
    black, white = prepared(np.zeros(3)), prepared(np.ones(3))
    if black.shape != (3, *size) or not (scale := (white - black)[:, middle, centre]).all():
        return unknown
    std, mean = 1 / scale, -black[:, middle, centre] / scale
    down, across = np.meshgrid(np.linspace(0, 1, _HEIGHT), np.linspace(0, 1, _WIDTH), indexing="ij")
    probe = np.stack([across, down, 0.5 + 0.5 * np.sin(9 * across) * np.cos(7 * down)], -1)
    wanted = prepared(probe) * std[:, None, None] + mean[:, None, None]
    shown = np.polyfit(np.linspace(0, 1, size[0]), wanted[1, :, centre], 1)[0]  # the share of the photo's height
    for spec in (
        ImageSpec(*size, "stretch"),
        ImageSpec(*size, "letterbox", fill=round(float(wanted[0, 0, centre]), 4)),
        ImageSpec(*size, "crop", crop=round(float(np.clip(shown, 0.1, 1)), 3)),
    ):
        if np.abs(fit_photo(probe.astype(np.float32), spec).array[0] - wanted).mean() < _MOST_DIFFERENCE:
            is_plain = np.allclose(mean, 0, atol=1e-5) and np.allclose(std, 1)
            levels = {"mean": mean.round(5).tolist(), "std": std.round(5).tolist()}
            return spec if is_plain else dataclasses.replace(spec, **levels)
    return unknown
