"""Models whose weights and inputs live on torch's best device. That is the CPU where torch has no GPU."""

import pytest
import torch
import zoo
from support import judge
from torch import nn
from torch.nn import functional as F

import stillgraph

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def samples():
    return [(x.to(DEVICE), keep.to(DEVICE)) for x, keep in judge.filtered_samples()]


def test_the_model_stays_where_it_is(path):
    model = nn.Linear(4, 2).to(DEVICE)
    result = judge.check(lambda x, keep: model(x[keep]), samples(), path, providers=["cpu", "gpu"])
    assert result.report.passed and model.weight.device.type == DEVICE


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_detectors(name, path):
    """The first call of Faster R-CNN moves its anchors to the device."""
    photos = [([photo.to(DEVICE)],) for photo in zoo.photos()[:2]]
    result = stillgraph.export(zoo.build(name).to(DEVICE), photos[0], path, samples=photos[1:])
    assert result.report.passed and not result.warnings


def to_the_cpu(x, keep):
    moved = x.cpu()
    moved += 1  # a copy from a GPU, and x itself on the CPU
    return x[keep], moved


def there_and_back(x, keep):
    same = x.to(x.device)
    same *= 2
    return x.cpu()[keep.cpu()].to(x.device).sum(0) + torch.ones(4, device=x.device) * torch.tensor(3.0)


def by_device(x, keep):
    rows = x[keep]
    return rows.sin() if rows.is_cuda and rows.sum() > 0 else rows.cos() + rows.new_ones(4).get_device()


def by_way_of_python(x, keep):
    first, rows = torch.as_tensor(x[0].tolist(), device=DEVICE), torch.ones(int(keep.sum()), 4, device=DEVICE)
    return rows + first + (first.device == rows.device == x.device) + torch.tensor([x[0, 0], x[0, 1]]).is_cuda


@pytest.mark.parametrize("model", [to_the_cpu, there_and_back, by_device, by_way_of_python])
def test_moves_between_devices(model, path):
    judge.check(model, samples(), path)


def test_a_draw_on_the_device_is_refused(path):
    def model(x, keep):
        return x * F.dropout(torch.ones(4, device=x.device), training=True)

    with pytest.raises(stillgraph.StillgraphError, match="random"):
        stillgraph.export(model, samples()[0], path, verify=False)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_is_neither_the_reference_nor_in_the_weights(precision, path):
    conv, a, b = nn.Conv2d(64, 64, 3).to(DEVICE), *torch.randn(2, 256, 256, device=DEVICE)

    def model(x):
        return conv(x).flatten(2) @ (a @ b)

    torch.set_float32_matmul_precision(precision if DEVICE == "cuda" else "highest")
    try:
        before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        assert stillgraph.export(
            model, (torch.randn(1, 64, 18, 18, device=DEVICE),), path, tolerance=2e-5
        ).report.passed
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_autocast(path):
    layer = nn.Linear(4, 4).to(DEVICE)

    def model(x, keep):
        with torch.autocast(DEVICE, torch.float16):
            return layer(x[keep]).relu()

    judge.check(model, samples(), path)


def test_half_precision_and_samples_from_files(path, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE, torch.float16).eval()
    x = torch.rand(1, 3, 8, 8, dtype=torch.float16)
    torch.save(x.flip(3), tmp_path / "sample.pt")
    assert stillgraph.export(model, (x.to(DEVICE),), path, samples=[tmp_path / "sample.pt"]).report.passed
    assert stillgraph.verify(model, path, [tmp_path / "sample.pt"]).passed
