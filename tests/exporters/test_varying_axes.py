"""Inputs whose sizes vary. Every file here is judged with junk in its padding."""

import numpy as np
import pytest
import torch
from support import serving
from torch import nn
from torch.nn import functional as F
from torchvision.ops import roi_align

import stillgraph

IMAGE = {"dynamic_axes": {"x": {2: "height", 3: "width"}}, "capacity": {"height": 12, "width": 16}}
TOKENS = {"dynamic_axes": {"x": {1: "tokens"}}, "capacity": {"tokens": 10}}


def images():
    return [(torch.randn(1, 4, *size),) for size in ((8, 9), (12, 16), (1, 1), (2, 7), (11, 4), (0, 3), (5, 5))]


def sentences():
    return [(torch.randn(1, length, 8),) for length in (4, 10, 1, 2, 7, 0)]


def calling(layer, call=lambda layer, x: layer(x)):
    layer.eval()
    return lambda: lambda x: call(layer, x)


ON_IMAGES = {
    "convolutions": lambda: nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding="same")),
    "a long kernel": lambda: nn.Conv2d(4, 2, 5),
    "mirrored edges": lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
    "circular edges": lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 3, 2), nn.PixelShuffle(2)),
    "norms": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, eps=0.1)),
    "pools": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(2)),
    "doubled": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "to one size": lambda: nn.Upsample((5, 6), mode="bicubic"),
    "smoothed": lambda: lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    "smoothed, cubic": lambda: lambda x: F.interpolate(x, (1, 7), mode="bicubic", antialias=True, align_corners=True),
    "smoothed by a factor": lambda: lambda x: F.interpolate(x, scale_factor=(0.6, 2.1), mode="bicubic", antialias=True),
    "by a fraction": lambda: nn.Upsample(scale_factor=1.5),
    "back again": lambda: lambda x: x + F.interpolate(F.max_pool2d(x, 2), x.shape[-2:]),
    "to a multiple": lambda: lambda x: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)),
    "patches": lambda: lambda x: F.unfold(x, 2, stride=2).softmax(-1),
    "pooled boxes": lambda: lambda x: roi_align(x, [torch.tensor([[0.5, 1, 9, 6], [7, 3, 20, 13]])], 2, 1.0, 2),
    "the centre": lambda: lambda x: x[..., x.shape[2] // 2, x.shape[3] // 2] / max(x.shape),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_images_of_any_size(name, path):
    samples = [(x,) for (x,) in images() if x.numel() or name != "pooled boxes"]  # torchvision reads out of bounds
    layer = ON_IMAGES[name]()
    layer = layer.eval() if isinstance(layer, nn.Module) else layer
    serving.check(lambda: lambda x: layer(x), samples, path, **IMAGE)


ON_SENTENCES = {
    "encoder": lambda: calling(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "lstm": lambda: calling(nn.LSTM(8, 3, batch_first=True, bidirectional=True)),
    "the last token": lambda: calling(nn.Linear(8, 3), lambda layer, x: layer(x)[:, -1]),
    "causal if long": lambda: lambda: lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 2),
    "positions": lambda: calling(nn.Embedding(7, 8), lambda table, x: x + table(torch.arange(x.shape[1]))),
    "a loop": lambda: lambda: lambda x: sum((row * at for at, row in enumerate(x[0])), torch.zeros(8)),
}


@pytest.mark.parametrize("name", ON_SENTENCES)
@pytest.mark.parametrize("is_batched", [False, True])
def test_sentences_of_any_length(name, is_batched, path):
    serving.check(ON_SENTENCES[name](), sentences(), path, dynamic_batch=is_batched, **TOKENS)


def test_a_count_outside_the_capacity_clears_exact(path):
    stillgraph.export(lambda x: x.sum(1), sentences()[0], path, **TOKENS)
    session = serving.RawFile(path).session
    for count, exact in ((-1, False), (0, True), (10, True), (11, False), (2**40, False)):
        assert session.run(["exact"], {"x": np.ones((1, 10, 8), np.float32), "tokens": np.array([count])})[0] == exact


def test_an_input_beyond_the_capacity_names_the_axis_and_the_option(path):
    long = torch.ones(1, 11, 8)
    with pytest.raises(stillgraph.StillgraphError, match=r"11 entries on the axis tokens.*capacity=\{'tokens': 11\}"):
        stillgraph.export(lambda x: x.sum(1), (long,), path, **TOKENS)
    stillgraph.export(lambda x: x.sum(1), sentences()[0], path, **TOKENS)
    with pytest.raises(stillgraph.StillgraphError, match=r"axis tokens has 11 entries.*capacity=\{'tokens': 11\}"):
        stillgraph.load(path)(long.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"x": {1: "tokens"}}}, r"capacity=\{'tokens': N\}"),
        ({"dynamic_axes": {"x": {0: "batch"}}}, "dynamic_batch=True"),
        ({"dynamic_axes": {"y": {1: "n"}}, "capacity": 9}, "the inputs are x"),
        ({"dynamic_axes": {"x": {3: "n"}}, "capacity": 9}, "has no axes"),
        ({"dynamic_axes": {"x": {1: "n", 2: "n"}}, "capacity": 9}, "two sizes"),
        ({"dynamic_axes": {"x": {1: "mask"}}, "capacity": 9}, "cannot be named 'mask'"),
        ({"dynamic_axes": ["x"]}, "names inputs and their axes"),
        ({"capacity": (9, 3)}, "smallest to the largest"),
        ({"capacity": {"a": (1, 2), "b": (1, 2, 3)}}, "one for every tier"),
    ],
)
def test_options_that_make_no_sense(options, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        stillgraph.export(lambda x: x.sum(1), sentences()[0], path, **options)
    assert not path.exists()


def test_verification_tries_other_sizes_and_junk(path, monkeypatch):
    from stillgraph.rewrites.padding.padder import Padder

    monkeypatch.setattr(Padder, "filled", lambda self, node, *args, **kwargs: self.static[node])
    with pytest.raises(stillgraph.VerificationError, match=r"pass padding.pad_sizes|translation"):
        stillgraph.export(lambda x: x.sum(1), sentences()[1], path, **TOKENS)


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"precision": "int8"}, {"target": "tensorrt"}])
def test_with_a_precision_or_a_target(options, path):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    example, *others = sentences()
    options |= TOKENS | {"input_names": ["x"], "dynamic_batch": True}
    stillgraph.export(model, example, path, samples=others, **options)
    assert stillgraph.verify(model, path, sentences()).passed
    (short,), (long,) = stillgraph.load(path)([example[0][0].numpy(), others[0][0][0].numpy()])
    np.testing.assert_allclose(short, model(*example).detach(), atol=0.05)
    assert long.shape == (1, 10, 8)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_a_scale_that_leaves_an_axis_at_its_size(mode, path):
    def model(x):
        return F.interpolate(x, scale_factor=1.25, mode=mode)

    samples = [(torch.rand(1, 1, *size),) for size in ((12, 12), (3, 12), (12, 2), (3, 3))]
    stillgraph.export(model, samples[0], path, dynamic_axes={"x": {2: "h", 3: "w"}}, capacity={"h": 16, "w": 16})
    assert serving.outcomes(serving.RawFile(path), lambda: model, [[x] for x in samples]) == ["exact"] * 4


def test_a_capacity_beyond_the_limit_for_one_tensor_is_refused(path):
    with pytest.raises(stillgraph.StillgraphError, match="lower the capacity"):
        stillgraph.export(lambda x: x.sum(1), (torch.ones(1, 4),), path, dynamic_axes={"x": {1: "t"}}, capacity=10**12)
