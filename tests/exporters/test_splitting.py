"""`split=True`: the network for a device, and the decisions for its host."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import zoo
from support import judge
from torch import nn
from torchvision.ops import nms, roi_align

import stillgraph

DECIDING = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Where", "TopK"}
IMAGES = [(scale * torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)),) for scale in (1, 3, 0)]


class Detector(nn.Module):
    def __init__(self, has_second_stage=False):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
        self.head, self.second = nn.Conv2d(8, 5, 1, bias=False), nn.Linear(32, 3) if has_second_stage else None

    def forward(self, image):
        features = self.body((image - 0.1) * 4)
        rows = self.head(features).flatten(2)[0].T
        rows = rows[rows[:, 4] > 0.3]
        boxes = torch.cat([rows[:, :2].abs(), rows[:, :2].abs() + rows[:, 2:4].exp()], 1)
        boxes = boxes[nms(boxes, rows[:, 4], 0.7)]
        if self.second is None:
            return boxes
        return boxes, self.second(roi_align(features, [boxes], 2, sampling_ratio=1).flatten(1)).softmax(1)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(("stages", "names"), [(1, "device host"), (2, "device host device2 host2")])
def test_the_parts_give_the_whole_files_outputs(stages, names, path):
    model = Detector(stages == 2).eval()
    result = stillgraph.export(model, IMAGES[0], path, samples=IMAGES[1:], split=True)
    assert result.report.passed and [x.name for x in result.parts] == [f"model.{x}.onnx" for x in names.split()]
    first, *_ = result.parts
    assert not operators(first) & DECIDING
    for part, place in result.parts.items():
        judge.assert_static(part)
        shapes = [tuple(tensor.dims) for tensor in onnx.load(part).graph.initializer]
        assert bool({(8, 3, 3, 3), (32, 3), (3, 32)} & set(shapes)) == (place == "device")
    whole, loaded = ort.InferenceSession(path), stillgraph.load(path)
    for (image,) in IMAGES:
        tensors = {"image": image.numpy()}
        for session in map(ort.InferenceSession, result.parts):
            results = session.run(None, {x.name: tensors[x.name] for x in session.get_inputs()})
            tensors |= dict(zip((x.name for x in session.get_outputs()), results, strict=True))
        for output, want in zip(whole.get_outputs(), whole.run(None, {"image": image.numpy()}), strict=True):
            np.testing.assert_allclose(tensors[output.name], want, rtol=1e-4, atol=1e-5)
        with torch.no_grad():
            judge.assert_equal(list(loaded(image.numpy())), judge.arrays(model(image)))


def test_the_parts_go_with_their_export(path):
    model = Detector().eval()
    device, _ = stillgraph.export(model, IMAGES[0], path, split=True).parts
    stored = device.read_bytes()
    device.write_bytes(stored + b"\x32\x00")
    with pytest.warns(RuntimeWarning, match=r"its part model\.device\.onnx is missing, or is from another export"):
        assert stillgraph.load(path)(IMAGES[0][0].numpy()).exact
    device.write_bytes(stored)
    stillgraph.export(model, IMAGES[0], path)
    assert os.listdir(path.parent) == [path.name]


def test_a_residual_network_in_int8_is_one_part(path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    first, *samples = torch.randn(4, 1, 6, 32)
    result = stillgraph.export(model, (first,), path, samples=samples, precision="int8", split=True)
    assert list(result.parts.values()) == ["device", "host"] and result.report.passed


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "no network"), ({"dynamic_batch": True}, "no free batch"), ({"capacity": (2, 4)}, "no tiers")],
)
def test_what_cannot_be_split(options, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(lambda x: x[x > 0], (torch.randn(1, 8),), path, split=True, **options)
    assert not os.listdir(path.parent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if "320" in x else [pytest.mark.exhaustive]) for x in zoo.DETECTORS]
)
def test_the_detectors(name, path):
    result = stillgraph.export(zoo.build(name), (zoo.photos()[:1],), path, split=True)
    assert result.report.passed
    if "rcnn" not in name:
        device, _ = result.parts
        assert not operators(device) & DECIDING
