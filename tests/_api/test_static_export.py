import io
import threading

import numpy as np
import onnx
import pytest
import torch
from support import judge, serving
from support.models import TinyDetector, images
from torch import nn
from torch.onnx import export as imported_by_name

import stillgraph

pytestmark = pytest.mark.filterwarnings("ignore:stillgraph")


class Rows(nn.Module):
    def forward(self, x, scale=None):
        rows = x[x[:, 0] > 0]
        return rows if scale is None else rows * scale


X = torch.tensor([[1.0, 2], [-1, 0]])


@pytest.mark.parametrize("dynamo", [True, False])
def test_arguments_keep_their_meaning(dynamo, path):
    @stillgraph.static_export(samples=images()[1:], capacity={"nms": 60})
    def script():
        names = {"input_names": ["pixels"], "output_names": ["b", "s"], "dynamic_axes": {"b": {0: "n"}}}
        return imported_by_name(TinyDetector(), images()[0], path, opset_version=13, dynamo=dynamo, **names)

    for _ in range(2):
        returned = script()
    judge.assert_static(path)
    file = judge.File(path)
    assert file.outcome(TinyDetector(), images()[2]) == "exact"
    assert [v.name for v in (*file.session.get_inputs(), *file.session.get_outputs()[:3])] == [
        "pixels",
        "b",
        "s",
        "labels",
    ]
    assert onnx.load(path).opset_import[0].version == 13
    assert isinstance(returned, torch.onnx.ONNXProgram) if dynamo else returned is None


def test_the_patch_ends_with_the_block(path):
    code = torch.onnx.export.__code__
    with pytest.raises(KeyError), stillgraph.static_export() as results:
        torch.onnx.export(Rows(), (X,), path)
        raise KeyError
    assert results[0].report.passed
    assert torch.onnx.export.__code__ is code


def test_blocks_in_two_threads_may_end_in_any_order(path):
    code, entered, left = torch.onnx.export.__code__, threading.Event(), threading.Event()

    def later():
        with stillgraph.static_export():
            entered.set()
            left.wait()
            torch.onnx.export(Rows(), (X,), path)

    thread = threading.Thread(target=later)
    with stillgraph.static_export():
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    judge.assert_static(path)
    assert torch.onnx.export.__code__ is code


def test_file_objects_and_programs(path):
    with stillgraph.static_export():
        torch.onnx.export(Rows(), X, buffer := io.BytesIO(), dynamo=False)
        program = torch.onnx.export(Rows(), (X,))
    assert program.model_proto.graph.node == onnx.load_from_string(buffer.getvalue()).graph.node
    assert program(X)[1].tolist() == [1]
    program.save(path)
    assert stillgraph.load(path)(X)[0].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "call", [{"args": (X,), "kwargs": {"scale": X[0]}}, {"args": (X, {"scale": X[0]}), "dynamo": False}]
)
def test_keyword_arguments(call, path):
    with stillgraph.static_export():
        torch.onnx.export(Rows(), f=path, **call)
    assert stillgraph.load(path)(X, np.float32([2, 3]))[0].tolist() == [[2, 6]]


@pytest.mark.parametrize("external", [True, False])
def test_external_data(external, path):
    with stillgraph.static_export():
        torch.onnx.export(nn.Linear(2, 999), (X,), path, external_data=external)
    assert path.with_name("model.onnx.data").exists() == external


DYNAMIC_BATCH = [
    {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
    {"dynamic_shapes": {"x": {0: torch.export.Dim("batch")}, "scale": None}},
    {"dynamic_shapes": ({0: "batch"}, None)},
]


@pytest.mark.parametrize("dynamic", DYNAMIC_BATCH)
def test_a_dynamic_batch_is_one_file_a_size(dynamic, path):
    with (
        stillgraph.static_export(),
        pytest.raises(stillgraph.StillgraphError, match=r"input x .*batch_sizes=\(1, 4\)"),
    ):
        torch.onnx.export(Rows(), (X, X[0]), path, **dynamic)
    with stillgraph.static_export(batch_sizes=(1, 4), samples=[(-X, X[1])]):
        torch.onnx.export(Rows(), (X, X[0]), path, **dynamic)
    for name, size in (("model.onnx", 2), ("model.b1.onnx", 1), ("model.b4.onnx", 4)):
        assert judge.File(path.with_name(name)).outcome(Rows(), (torch.randn(size, 2), X[0])) == "exact"


def masked_sum(ids, mask):
    return (ids * mask).sum(1)


BATCH, TOKENS = torch.export.Dim("batch"), torch.export.Dim("tokens", max=6)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"capacity": {"tokens": 6}}, {"dynamic_axes": {name: {0: "b", 1: "tokens"} for name in ("ids", "mask", "y")}}),
        ({"capacity": 6}, {"input_names": ["a", "b"], "dynamic_axes": {"a": [0, 1], "b": [0, -1]}}),
        ({}, {"dynamic_shapes": [{0: BATCH, 1: TOKENS}] * 2}),
        ({"capacity": 6}, {"dynamic_shapes": {name: [torch.export.Dim.AUTO] * 2 for name in ("ids", "mask")}}),
    ],
)
def test_a_free_batch_and_a_varying_axis(options, call, path):
    with stillgraph.static_export(**options):
        torch.onnx.export(masked_sum, (X, X), path, **call)
    items = [(torch.randn(1, length), torch.randn(1, length)) for length in (6, 1, 3)]
    assert serving.outcomes(serving.RawFile(path), lambda: masked_sum, [items]) == ["exact"] * 3


def test_a_first_axis_with_a_capacity_is_no_batch(path):
    with stillgraph.static_export(capacity={"points": 9}):
        torch.onnx.export(lambda x: x.mean(0), (X,), path, dynamic_axes={"x": {0: "points"}})
    assert stillgraph.load(path)(torch.arange(10.0).view(5, 2).numpy())[0].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"batch_sizes": (1,)}, {"dynamic_axes": {"x": [1]}}, "dynamic on the axes"),
        ({}, {"dynamic_axes": {"x": {0: "b", 1: "n"}}}, r"static_export\(capacity=\{'n': N\}\)"),
        ({}, {"export_params": False}, "export_params"),
        ({"capacities": 3}, {}, "no option 'capacities'"),
    ],
)
def test_what_it_cannot_do(options, call, message, path):
    with pytest.raises(stillgraph.StillgraphError, match=message), stillgraph.static_export(**options):
        torch.onnx.export(Rows(), (X,), path, **call)
