"""What the code proves of a size, the file knows."""

import math

import pytest
import torch
from support import judge, serving
from torch import nn
from torch.nn import functional as F

import stillgraph

HEAT = [(torch.rand(90, 100, generator=torch.Generator().manual_seed(0)) * s,) for s in (1, 0.9905, 0.5, 1.5)]
PHOTO = {"dynamic_axes": {"x": {2: "h", 3: "w"}}, "capacity": {"h": 70, "w": 90}}
PHOTOS = [
    (torch.rand(1, 1, *size, generator=torch.Generator().manual_seed(0)),)
    for size in ((30, 40), (70, 9), (33, 90), (8, 8))
]


@pytest.mark.parametrize("name", ["best_first", "returns_early", "a_list_of_two"])
def test_a_list_that_is_cut_if_it_is_longer(name, path):
    layer = nn.Linear(1, 8)

    def matched(scores):
        x = layer(scores[:, None])
        return (x @ x.T).softmax(1) @ x

    def best_first(heat):
        scores = heat[heat > 0.99]
        return matched(scores.topk(16).values if len(scores) > 16 else scores)

    def returns_early(heat):
        scores = heat[heat > 0.99]
        if 16 >= scores.shape[0]:  # noqa: SIM300
            return matched(scores).tanh()
        return matched(scores.topk(16).values)

    def a_list_of_two(heat):
        lists = [x.topk(8).values if len(x) > 8 else x for x in (half[half > 0.99] for half in heat.chunk(2))]
        return matched(F.pad(lists[0], (0, max(len(lists[0]), len(lists[1])) - len(lists[0])))), matched(lists[1])

    assert judge.check(locals()[name], HEAT, path).macs <= 16 * 8 + 2 * 16 * 16 * 8


def centred_as_in_yolo(x):
    height, width = x.shape[2:]
    gain = min(64 / height, 64 / width)
    rows, columns = int(round(height * gain)), int(round(width * gain))  # noqa: RUF046
    down, across = (64 - rows) / 2, (64 - columns) / 2
    sides = [round(across - 0.1), round(across + 0.1), round(down - 0.1), round(down + 0.1)]
    return F.pad(F.interpolate(x, (rows, columns), mode="bilinear"), sides, value=0.4)


def in_whole_numbers(x):
    height, width = x.shape[2:]
    rows, columns = (64, width * 64 // height) if height > width else (height * 64 // width, 64)
    x = F.interpolate(x, (rows, columns), mode="bilinear", antialias=True)
    return F.pad(x, ((64 - columns) // 2, (65 - columns) // 2, 0, 64 - x.shape[2]))


def onto_a_canvas(x):
    gain = 64 / max(x.shape[2:])
    x = F.interpolate(x, [math.ceil(size * gain - 1e-6) for size in x.shape[2:]], mode="bicubic", antialias=True)
    canvas = torch.zeros(1, 1, 64, 64)
    canvas[..., : x.shape[2], : x.shape[3]] = x
    return canvas


@pytest.mark.parametrize("letterbox", [centred_as_in_yolo, in_whole_numbers, onto_a_canvas])
def test_a_letterbox_gives_a_fixed_canvas(letterbox, path):
    result = serving.check(lambda: letterbox, PHOTOS, path, **PHOTO)
    assert not any(judge.File(path).manifest["outputs"][0]["counts"])
    assert all(x.origin == "proven" and x.capacity <= 64 for x in result.capacities if x.site.startswith("size"))


def test_padding_to_a_multiple_stays_within_the_next_one(path):
    serving.check(lambda: lambda x: F.pad(x, (0, -x.shape[3] % 30, 0, -x.shape[2] % 8)), PHOTOS, path, **PHOTO)
    assert judge.File(path).session.get_outputs()[0].shape == [1, 1, 72, 90]


def test_the_sides_of_one_picture_share_one_headroom(path):
    def model(x, size):
        return F.interpolate(x, (int(size[0]), int(size[1])), mode="bilinear")

    result = stillgraph.export(model, (PHOTOS[0][0], torch.tensor([150, 200])), path)
    assert [x.capacity for x in result.capacities] == [400]


def with_linspace(x):
    return (
        x * torch.linspace(x.min(), 1, steps=x.shape[3]) + torch.linspace(0, 9, x.shape[2], dtype=torch.int64)[:, None]
    )


def with_affine_grid(x):
    theta = x[:, 0, :2, :3] - 0.5
    return [F.affine_grid(theta, x.shape, align_corners=corners) for corners in (True, False)]


@pytest.mark.parametrize("model", [with_linspace, with_affine_grid])
def test_no_path_for_each_size(model, path):
    assert serving.check(lambda: model, PHOTOS, path, **PHOTO).nodes < 200
