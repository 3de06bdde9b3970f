"""Exported files in QNN's emulator, in tract, and in the builder of TensorRT for RTX."""

import pytest
import torch
from support import toolchains
from torchvision.ops import batched_nms, roi_align

import stillgraph

pytestmark = pytest.mark.toolchain


def post_process(boxes, scores, labels):
    passed = scores > 0.3
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    keep = batched_nms(boxes, scores, labels, 0.5)[:50]
    return boxes[keep], scores[keep], labels[keep]


def scene(side, levels=300, top=1.0):
    """Boxes at 5 by 5 places, whose overlaps are far from the threshold. Few `levels` make tied scores."""
    g = torch.Generator().manual_seed(0)
    corner = side * (2 * torch.randint(5, (300, 2), generator=g) + 0.1 * torch.rand(300, 2, generator=g))
    scores = top * (torch.randperm(300, generator=g) % levels) / levels
    return torch.cat([corner, corner + side], 1), scores, torch.randint(3, (300,), generator=g)


SCENES = [scene(30), scene(400), scene(0.01), scene(30, levels=4), scene(30, top=0.1)]


def pooled(x, boxes):
    features = roi_align(x, [boxes[boxes[:, 0] < 4]], 2, sampling_ratio=2).flatten(1)
    return features, x.flatten().softmax(0), torch.zeros(8).index_add(0, features.argmax(1), features[:, 0])


def maps_and_boxes():
    g = torch.Generator().manual_seed(0)
    corner = 8 * torch.rand(6, 2, generator=g)
    return torch.randn(1, 2, 9, 9, generator=g), torch.cat([corner, corner + 3], 1)


@pytest.mark.parametrize(("toolchain", "options"), [("qnn", {"whole": True}), ("tract", {})])
def test_a_post_processor_is_right(toolchain, options, path):
    assert stillgraph.export(post_process, SCENES[0], path, target=toolchain).warnings == []
    assert toolchains.outcomes(toolchain, path, post_process, SCENES, **options) == ["right"] * len(SCENES)


def test_a_file_with_no_target_is_flagged_on_qnn(path):
    stillgraph.export(post_process, SCENES[0], path)
    assert toolchains.outcomes("qnn", path, post_process, SCENES, whole=True) == ["flagged"] * len(SCENES)


@pytest.mark.parametrize("length", [3000, 6000])
def test_counts_and_places_do_not_round_on_qnn(length, path):
    def model(x):
        places = (x > 0).nonzero()[:, 0]
        return places, places % 7, (x > -1).sum(), (x > 0).cumsum(0), x.sort(descending=True, stable=True).indices[:99]

    samples = [(torch.randn(length, generator=torch.Generator().manual_seed(0)).round() + shift,) for shift in (0, 2)]
    stillgraph.export(model, samples[0], path, target="qnn", capacity=length)
    assert toolchains.outcomes("qnn", path, model, samples) == ["right"] * 2


@pytest.mark.parametrize("toolchain", ["qnn", "tract"])
def test_rois_and_scatters_are_right(toolchain, path):
    stillgraph.export(pooled, maps_and_boxes(), path, target=toolchain)
    assert toolchains.outcomes(toolchain, path, pooled, [maps_and_boxes()]) == ["right"]


def test_a_quotient_on_a_threshold_decides_as_in_eager_in_tract(path):
    def model(a, b):
        return (a / b).floor(), a / b >= 3

    b = torch.arange(1.0, 200)
    stillgraph.export(model, (3 * b, b), path, target="tract")
    assert toolchains.outcomes("tract", path, model, [(3 * b, b), (7 * b, b)]) == ["right"] * 2


def test_tensorrt_rtx_builds_what_is_exported_for_it(path):
    stillgraph.export(pooled, maps_and_boxes(), path)
    assert not toolchains.builds_in_tensorrt_rtx(path)
    for model, args in ((pooled, maps_and_boxes()), (post_process, SCENES[0])):
        stillgraph.export(model, args, path, target="tensorrt-rtx")
        assert toolchains.builds_in_tensorrt_rtx(path)
