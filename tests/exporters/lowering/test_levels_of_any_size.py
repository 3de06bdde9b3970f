"""uint8 resized from and to a varying size, level for level."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

import stillgraph

SIZES = [(30, 41), (2, 97), (64, 100), (17, 17), (24, 20), (63, 2), (5, 9), (48, 80), (33, 99)]


def assert_same_levels(model, path, layout="CHW"):
    photos = [torch.randint(256, (3, *size) if layout == "CHW" else (*size, 3), dtype=torch.uint8) for size in SIZES]
    axes = {layout.index("H"): "h", layout.index("W"): "w"}
    options = {"input_names": ["photo"], "dynamic_axes": {"photo": axes}, "capacity": {"h": 64, "w": 100, "*": 400}}
    stillgraph.export(model, (photos[0],), path, verify=False, **options)
    file = stillgraph.load(path)
    for photo in photos:
        np.testing.assert_array_equal(file(photo.numpy())[0], model(photo))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(24, 20), (3, 131)])
def test_to_a_fixed_size(size, mode, antialias, path):
    assert_same_levels(lambda photo: F.interpolate(photo[None], size, mode=mode, antialias=antialias), path)


def test_with_corners_aligned(path):
    assert_same_levels(lambda photo: F.interpolate(photo[None], (9, 50), mode="bilinear", align_corners=True), path)


def test_torchvisions_resize_of_the_shorter_side_with_the_channels_last(path):
    assert_same_levels(lambda photo: transforms.resize(photo.permute(2, 0, 1), [16], max_size=400), path, "HWC")
