"""The forms for QNN, tract and TensorRT for RTX give eager's results, here in onnxruntime on the CPU."""

import numpy as np
import onnx
import pytest
import torch
from support import judge
from support.graphs import given, program_of
from support.models import random_boxes
from torchvision.ops import nms, roi_align

import stillgraph
from stillgraph._base import targets
from stillgraph._onnx.restrictions import target_faults
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import compute, order
from stillgraph.rewrites.legalize.checks import check_tie_order
from stillgraph.rewrites.passes import Context, find_pass
from stillgraph.rewrites.planning.limits import Planner


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def sites(path):
    return [limit["site"] for limit in judge.File(path).manifest["limits"]]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [1, 3])
def test_rois_are_gathered(ratio, aligned, path):
    def model(x, rois, keep):
        return roi_align(x, rois[keep], (2, 3), 0.5, ratio, aligned)

    g = torch.Generator().manual_seed(0)
    # Boxes on the map, across its edges, far from it, and inverted.
    rois = torch.cat([torch.randint(2, (40, 1), generator=g), 40 * torch.rand(40, 4, generator=g) - 12], 1)
    x = torch.randn(2, 3, 7, 9, generator=g)
    spoiled = x.clone()
    spoiled[0, 0, 0, 0] = torch.nan
    samples = [(x, rois, torch.arange(40) < n) for n in (30, 40, 0)] + [(spoiled, rois, torch.arange(40) < 40)]
    judge.check(model, samples, path, target="tract")
    assert "RoiAlign" not in operators(path)


def test_an_adaptive_roi_align_is_named_by_its_line(path):
    def model(x, boxes):
        return roi_align(x, [boxes], 2)

    result = stillgraph.export(model, (torch.randn(1, 2, 9, 9), random_boxes(4, 9.0)), path, target="tensorrt-rtx")
    assert "sampling_ratio above 0" in result.warnings[0]
    assert f"test_for_toolchains.py:{model.__code__.co_firstlineno + 1}" in result.warnings[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("kind", ["sum", "prod", "amax", "amin", "mean"])
def test_a_scatter_that_combines_is_a_reduction(kind, dtype, path):
    def model(x, index, updates):
        return x.scatter_reduce(1, index, updates, kind), x.scatter_reduce(0, index.T, updates, kind)

    g = torch.Generator().manual_seed(0)
    x, updates = ((4 * torch.randn(shape, generator=g)).to(dtype) for shape in ((4, 5), (6, 6)))
    samples = [(x, torch.randint(n, (3, 6), generator=g), updates) for n in (4, 1)]
    judge.check(model, samples, path, target="tensorrt-rtx")
    assert "ScatterElements" not in operators(path)


def test_narrowed_outputs_come_back_as_int64_or_flagged(path):
    stillgraph.export(lambda x: x[x > 0] * 2, (torch.arange(-2, 4),), path, target="tract")
    assert onnx.TensorProto.INT64 not in {value.type.tensor_type.elem_type for value in onnx.load(path).graph.output}
    model = stillgraph.load(path)
    judge.assert_equal(list(model(np.arange(-3, 3))), [np.array([2, 4])])
    with pytest.raises(stillgraph.InexactError, match=r"beyond 2\*\*30"):
        model(np.arange(6) << 30)


def test_wide_integers_are_held_in_int32_or_flagged(path):
    def model(x, keep):
        steps = x[keep].long()
        return steps.cumsum(0), steps.sort().values, torch.cat([steps, steps.new_zeros(1)]).amax(), steps.sum().float()

    samples = [(9 * x[:, 0], keep) for x, keep in judge.filtered_samples()]
    judge.check(model, [*samples, (torch.full((10,), 2.0**29), samples[0][1])], path, may_flag=[6], target="tract")
    assert not judge.File(path).run((torch.full((10,), 2.0**29), samples[0][1]))[1]


def test_remainders_keep_the_sign_of_the_divisor(path):
    a, b = torch.arange(-9, 9).repeat(4) * 1001, torch.tensor([7, -7, 1, -2]).repeat_interleave(18)
    judge.check(lambda a, b: (a % b, a.argsort(stable=True) % 5), [(a, b)], path, target="qnn")
    assert "Mod" not in operators(path)


def with_later_ties_first(node, x):
    """As on QNN."""
    values = {}
    for step in order([node]):
        inputs = [values[earlier] for earlier in step.inputs]
        if step.op is prims.TOPK:
            axis = step.attrs["axis"]
            values[step] = inputs[0].argsort(dim=axis, stable=True).flip(axis).narrow(axis, 0, step.dims[axis])
        elif step.op is prims.INPUT or step.is_constant:
            values[step] = step.value if step.is_constant else x
        else:
            values[step] = compute(step, step.dims, inputs)
    return values[node]


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(("k", "axis"), [(1, 1), (7, 1), (20, 1), (4, 0), (9, 0)])
def test_no_tie_is_left_to_the_runtime(k, axis):
    x = torch.randint(-2, 2, (9, 20), generator=torch.Generator().manual_seed(0)).float()
    before = program_of(ops.topk(given(9, 20), k, axis))
    after = find_pass("legalize.break_ties").rewrite(before, Context(Planner({}, []), targets.named("qnn")))
    stable = x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, k)
    assert not torch.equal(with_later_ties_first(before.outputs[0], x), stable)
    assert torch.equal(with_later_ties_first(after.outputs[0], x), stable)


@pytest.mark.parametrize("beyond", [torch.nan, torch.inf, -7e4])
@pytest.mark.parametrize("model", [torch.sort, torch.argmax, lambda x: x[x != 1].sort(descending=True)])
def test_a_ranked_value_beyond_float16_is_flagged(model, beyond, path):
    x = torch.tensor([3.0, 1, -6e4, 6e4, 2])
    judge.check(model, [(x,), (-x,)], path, target="qnn")
    assert judge.File(path).outcome(model, (x.index_fill(0, torch.tensor(0), beyond),)) == "flagged"


def test_boxes_of_any_size_within_float16_are_suppressed(path):
    def model(boxes, scores):
        return nms(boxes, scores, 0.3)

    boxes, scores = random_boxes(60, 100.0), torch.randperm(60) / 60
    judge.check(model, [(boxes * scale, scores) for scale in (1, 1e-3, 300)], path, target="qnn")
    assert judge.File(path).outcome(model, (boxes * 3000, scores)) == "flagged"


@pytest.mark.parametrize(
    ("model", "probed_for"),
    [
        (lambda x: x.relu().sum(), []),
        (lambda x: x.topk(3), [None]),
        (lambda x: (x > 0).sum(), [None]),
        (lambda x: x[x > 0].softmax(0), [None]),
        (lambda x: x.isinf(), [None]),
        (lambda x: x.clamp(max=1e5) + 1e6, [None, "qnn"]),
        (lambda x: x.long() * 99991, [None, "qnn"]),
    ],
)
def test_only_a_graph_that_needs_float32_tests_its_runtime(model, probed_for, path):
    for target in (None, "qnn"):
        result = judge.check(model, [(torch.randn(3000),)], path, target=target)
        assert ("runtime" in sites(path)) == (target in probed_for)
        is_warned = any("exact will be false on qnn" in warning for warning in result.warnings)
        assert is_warned == (target == "qnn" and target in probed_for)


def test_a_file_whose_constants_are_rounded_to_float16_is_flagged(path):
    x = torch.randn(9)
    stillgraph.export(lambda x: x[x > 0].sort(), (x,), path)
    file = onnx.load(path)
    for tensor in file.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = onnx.numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    onnx.save(file, path)
    for signed in (x.abs(), -x.abs()):
        with pytest.raises(stillgraph.InexactError, match=r"computes in float16.*the target qnn"):
            stillgraph.load(path)(signed.numpy())


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(("k", "axis"), [(1, 1), (7, 1), (20, 1), (4, 0)])
def test_another_order_of_ties_is_noticed_exactly_where_it_shows(k, axis):
    places = ops.topk(given(9, 20), k, axis, stable=True)
    is_misordered = check_tie_order._is_misordered(places, -9.0)
    g = torch.Generator().manual_seed(0)
    for levels in (2, 50, 3000, 3000, 10**6):
        x = torch.randint(levels, (9, 20), generator=g).float()
        stable = x.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, k)
        assert bool(with_later_ties_first(is_misordered, x)) != torch.equal(with_later_ties_first(places, x), stable)
    assert not with_later_ties_first(is_misordered, torch.full((9, 20), -9.0))  # padding


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_narrow_integers_wrap_round_as_int32(dtype, path):
    def model(x):
        part = x[1:].T
        return part + 200, part * part, (part // 3).amax(0), (x.float() / 2).to(dtype)[x > 9], x.long().neg().to(dtype)

    limits = torch.iinfo(dtype)
    judge.check(model, [(torch.randint(limits.min, limits.max, (5, 6), dtype=dtype),)], path, target="tensorrt")
    faults = target_faults(onnx.load(path), targets.named("tensorrt"))
    assert {fault.operator for fault in faults} == (set() if dtype == torch.uint8 else {"Cast"})


def test_cuda_gets_no_tangent(path):
    judge.check(torch.tan, [(torch.linspace(-1.5, 1.5, 9),)], path, target="cuda")
    assert "Tan" not in operators(path)
