import functools

import onnx
import pytest
import torch
from support import judge
from support.models import TinyDetector, images, random_boxes
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

import stillgraph
from stillgraph._base import targets
from stillgraph._onnx.restrictions import target_faults
from stillgraph._runtime import providers


def many_forms(x, keep):
    rows, image = x[keep], x[None, None]
    return (
        x.view(2, 5, 4).softmax(1),
        rows[rows[:, 0] >= 0].triu(),
        rows.split(2, 1),
        (rows * 9).int().clamp(-2, 3),
        F.layer_norm(rows, (4,)),
        F.hardswish(rows),
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, (7, 5), mode="bilinear"),
        rows.cumsum(0).topk(min(2, len(rows)), 0),
    )


@pytest.mark.parametrize("opset", range(11, providers.newest_opset() + 1))
def test_every_opset(opset, path):
    judge.check(many_forms, judge.filtered_samples(), path, opset=opset)
    judge.check(TinyDetector(), images(), path, opset=opset)
    assert [entry.version for entry in onnx.load(path).opset_import] == [opset]


def test_an_opset_whose_kernel_onnxruntime_lacks(path):
    def model(x, keep):
        return roi_align(x[None, None], [x[keep].abs()], 2)

    judge.check(model, judge.filtered_samples(), path, opset=11)
    judge.check(model, judge.filtered_samples(), path, opset=21)
    try:
        judge.check(model, judge.filtered_samples(), path, opset=22)
    except stillgraph.StillgraphError as error:
        assert str(error) == "onnxruntime has no RoiAlign of opset 22. Use opset 21 or lower."


def test_the_lowest_opset_that_works_is_named(path):
    def model(x, keep):
        return x.index_add(0, x.argmax(1), x), x.scatter_reduce(0, x.argsort(1), x, "amax")

    with pytest.raises(
        stillgraph.StillgraphError, match=r"ScatterElements with the reduction max(?s:.*)lowest opset.* is 18"
    ):
        stillgraph.export(model, judge.filtered_samples()[0], path, opset=11)


@pytest.mark.parametrize("target", targets.TARGETS)
def test_export_picks_forms_that_the_target_takes(target, path):
    for model, samples in ((many_forms, judge.filtered_samples()), (TinyDetector(), images())):
        judge.check(model, samples, path, target=target)
        assert target_faults(onnx.load(path), targets.named(target)) == []


def test_tensorrt_gets_top_k_in_passes(path):
    model, samples = (
        functools.partial(nms, iou_threshold=0.5),
        [(random_boxes(4000, 900.0), torch.randint(99, (4000,)) / 99)],
    )
    stillgraph.export(model, samples[0], path, verify=False)
    assert {fault.operator for fault in target_faults(onnx.load(path), targets.named("tensorrt"))} == {"TopK"}
    judge.check(model, samples, path, target="tensorrt")
    assert target_faults(onnx.load(path), targets.named("tensorrt")) == []


def test_a_rule_that_cannot_be_kept_is_a_warning(path):
    result = stillgraph.export(lambda x: x & 5, (torch.arange(9),), path, target="tensorrt")
    assert "BitwiseAnd" in result.warnings[0]


@pytest.mark.parametrize("operator", ["STFT", "Hardmax", "DFT", "Det"])
def test_cuda_is_known_to_have_no_kernel(operator):
    assert not targets.named("cuda").takes(operator, "float32")


@pytest.mark.parametrize("operator", ["MaxPool", "LogSoftmax", "LayerNormalization", "GridSample", "Shape", "Min"])
def test_a_cuda_kernel_is_found_under_another_name(operator):
    assert targets.named("cuda").takes(operator, "float32")
