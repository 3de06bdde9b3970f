"""What a file for QNN or RKNN does about masks and shifted boxes, here in onnxruntime on the CPU."""

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from support import judge
from support.models import random_boxes
from torch.nn.functional import scaled_dot_product_attention
from torchvision.ops import nms

import stillgraph
from stillgraph._base import targets
from stillgraph._tools.inspection import inspect_file

LOWEST = torch.finfo(torch.float32).min
MASKED = {
    "sdpa": lambda x, seen: scaled_dot_product_attention(x, x, x, attn_mask=seen > 0),
    "causal": lambda x, seen: scaled_dot_product_attention(x, x, x, is_causal=True) * seen[:, :1],
    "a product": lambda x, seen: (x @ x.mT + (1 - seen) * LOWEST).softmax(-1),
    "filled scores": lambda x, seen: (x @ x.mT).masked_fill(seen == 0, -torch.inf).softmax(-1),
    "chosen scores": lambda x, seen: torch.where(seen > 0, x @ x.mT, -1e9).softmax(-1),
    "a fill": lambda x, seen: (x @ x.mT + torch.zeros(1, 4).masked_fill(seen == 0, -1e9)).softmax(-1),
}
X, SEEN = torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([[1.0, 1, 0, 1]])


def largest_constant(path):
    arrays = (onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer)
    return max(np.abs(array).max() for array in arrays if array.dtype.kind == "f" and array.size)


@pytest.mark.parametrize("form", MASKED)
def test_a_mask_is_within_float16_and_exact_or_flagged(form, path):
    model = MASKED[form]
    assert stillgraph.export(model, (X, SEEN), path, target="qnn").warnings == []
    assert largest_constant(path) <= targets.LARGEST_FLOAT16
    run = stillgraph.load(path, on_inexact="return")
    assert run(3 * X.numpy(), SEEN.flip(1).numpy()).exact
    for x, seen in ((3 * X, SEEN), (300 * X, SEEN), (X, 0 * SEEN), (X, 0.9999 * SEEN), (X, 2 * SEEN)):
        if (got := run(x.numpy(), seen.numpy())).exact:
            judge.assert_equal(list(got), judge.arrays(model(x, seen)))


def test_inspect_tells_that_exact_will_be_false(path, monkeypatch):
    monkeypatch.setenv("STILLGRAPH_RKNN_PYTHON", "")
    stillgraph.export(MASKED["sdpa"], (X, SEEN), path)
    found = inspect_file(path, targets.named("rknn"), needs_profile=False)
    assert "exact will be false there" in found.text and "no rule is broken" not in found.text and not found.is_fit


def test_classes_that_are_shifted_apart_become_groups(path):
    def model(boxes, scores, classes):
        return nms(boxes + classes[:, None] * 7680, scores, 0.4)

    boxes, scores, classes = random_boxes(200), torch.rand(200), torch.randint(76, 80, (200,)).float()
    assert stillgraph.export(model, (boxes, scores, classes), path, target="qnn").report.passed
    run = stillgraph.load(path, on_inexact="return")
    assert run(boxes.numpy(), scores.numpy(), classes.numpy())[0].tolist() == model(boxes, scores, classes).tolist()
    assert not run(boxes.numpy() + 4000, scores.numpy(), classes.numpy()).exact
    assert not run(boxes.numpy(), scores.numpy(), classes.numpy() / 1000).exact


def test_the_area_of_a_large_box_stays_within_float16(path):
    def model(boxes):
        boxes = boxes.clamp(0, 800)
        return ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).sqrt()

    boxes = torch.tensor([[0.0, 0, 800, 800], [10, 20, 11.5, 21], [100, 50, 700, 333]])
    assert stillgraph.export(model, (boxes,), path, target="qnn").report.passed
    graph = onnx.load(path)
    rooted = [node.input[0] for node in graph.graph.node if node.op_type == "Sqrt"]
    areas = onnx.reference.ReferenceEvaluator(graph).run(rooted, {graph.graph.input[0].name: boxes.numpy()})
    assert 0 < np.max(areas) <= targets.LARGEST_FLOAT16
    np.testing.assert_array_equal(stillgraph.load(path)(boxes.numpy())[0], model(boxes))


def test_w8a16_is_refused_where_its_opset_is_not_read(path):
    with pytest.raises(stillgraph.StillgraphError, match="rknn has no activations of 16 bits"):
        stillgraph.export(torch.nn.Linear(8, 2), (X,), path, target="rknn", precision="w8a16")


@pytest.mark.toolchain
def test_an_input_far_beyond_the_samples_is_flagged_on_the_chip(path):
    torch.manual_seed(0)
    model, image = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 1)), torch.rand(1, 3, 8, 8)
    with torch.no_grad():
        model[0].weight *= 20
    stillgraph.export(model, (image,), path, target="qnn")
    run = stillgraph.load(path, provider="qnn", on_inexact="return")
    given = (image, 255 * image, 60_000 * image, image.index_fill(2, torch.tensor(3), torch.nan))
    assert [run(x.numpy()).exact for x in given] == [True, True, False, False]


def test_for_rknn_a_skip_connection_ends_in_8_bits(path):
    first, second, image = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 1), torch.rand(1, 3, 16, 16)
    last = torch.nn.Linear(8, 16)

    def model(x):
        x = first(x).relu()
        return last((second(x) + x).relu().mean((2, 3)))

    stillgraph.export(
        model, (image,), path, samples=[(image.flip(3) ** 2,)], target="rknn", precision="int8", min_agreement=0.5
    )
    nodes = onnx.load(path).graph.node
    (mean,) = (node for node in nodes if node.op_type == "ReduceMean")
    assert [node.op_type for node in nodes if mean.input[0] in node.output] == ["DequantizeLinear"]
