"""Where onnxruntime goes its own way: the export follows the original, or flags."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import helper, numpy_helper
from support import judge, serving

import stillgraph

NAN = torch.nan


def saved(text, path, change=lambda graph: None):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> graph {text}')
    change(model.graph)
    onnx.save(model, path.with_name("source.onnx"))
    return path.with_name("source.onnx")


def on_lengths(body, lengths, path):
    source = saved(f"(float[1, 1, t] x) => (float[] y) {{ {body} }}", path)
    samples = [(torch.randn(1, 1, length),) for length in lengths]
    stillgraph.export(source, samples[0], path, dynamic_axes={"x": {2: "t"}}, capacity=max(lengths), verify=False)
    return set(serving.outcomes(serving.RawFile(path), lambda: judge.Original(source), [[x] for x in samples]))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_the_nearest_entry_at_a_tie(rounding, path):
    body = f's = Constant<value = int64[3] {{1, 1, 21}}>() y = Resize<nearest_mode = "{rounding}">(x, , , s)'
    assert on_lengths(body, range(2, 50), path) == {"exact"}


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_a_stride_above_the_kernel(side, path):
    body = f'w = Constant<value = float[1, 1, 1] {{2}}>() y = Conv<strides = [5], auto_pad = "{side}">(x, w)'
    assert on_lengths(body, range(6, 18), path) == {"exact"}


def test_a_pooling_whose_padding_turns_negative_is_flagged(path):
    body = 'y = MaxPool<kernel_shape = [2], strides = [4], auto_pad = "SAME_UPPER">(x)'
    assert on_lengths(body, [9, 10], path) == {"exact"}
    assert on_lengths(body, range(9, 13), path) <= {"exact", "flagged", "raises"}


@pytest.mark.parametrize(
    "body",
    [
        "at = ArgMax<select_last_index = 1>(x) y = Cast<to = 1>(at)",
        "y = Hardmax(x)",
        "y = Unique(x)",
        "k = Constant<value = int64[1] {2}>() y, at = TopK(x, k)",
        "k = Constant<value = int64[1] {2}>() y, at = TopK<largest = 0>(x, k)",
        "zero = Sub(x, x) low = Less(x, zero) rest = Not(low) kept = Compress(x, rest) y = ReduceMax(kept)",
    ],
)
def test_a_nan_that_is_ranked(body, path):
    rows = [[1.0, 3, 2, 0], [NAN, 1, 2, 0], [1, NAN, 2, 0], [1, 2, 0, NAN]]
    source = saved(f"(float[4] x) => (float[] y) {{ {body} }}", path)
    judge.check(source, [(torch.tensor(row),) for row in rows], path, may_flag=(1, 2, 3))


def test_a_backward_slice_to_the_largest_integer(path):
    text = """(float[5] x, int64[1] end) => (float[] y) <int64[1] back = {-1}, int64[1] axis = {0}> {
        y = Slice(x, back, end, axis, back) }"""
    ends = (0, 2**63 - 1, 2**31 - 1, 2**40, -(2**63), -2)
    judge.check(saved(text, path), [(torch.randn(5), torch.tensor([end])) for end in ends], path)


def test_a_clip_without_a_bound_in_float16(path):
    text = "(float16[2] x) => (float16[2] y) <float16 low = {0}> { y = Clip(x, low) }"
    judge.check(saved(text, path), [(torch.tensor([top, -1.0]).half(),) for top in (1, torch.inf)], path)


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(places, path):
    def add_bias(graph):
        values, at = numpy_helper.from_array(np.float32([2, 3]), "bias"), numpy_helper.from_array(np.int64(places))
        graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 3]))

    source = saved("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, bias) }", path, add_bias)
    judge.check(source, [(torch.randn(2, 3),)], path)
