import gc

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import stillgraph
from stillgraph.exporters.to_onnx.simplifying import simplified


def with_large_weights(body):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {body}')
    random = np.random.default_rng(0)
    for name in ("a", "b", "unused"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random((80, 80), np.float32), name))
    return model


def results(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.eye(80, dtype=np.float32)})


@pytest.mark.parametrize("fold", [False, True])
def test_large_weights_come_back_as_they_were(fold):
    original = with_large_weights(
        "(float[80,80] x) => (float[80,80] y, float[80,80] z) {t = MatMul(x, a) y = Add(t, b) z = Identity(b)}"
    )
    expected, source = results(original), ir.from_proto(original)
    result = ir.to_proto(simplified(source, fold))
    np.testing.assert_array_equal(results(result), expected)
    assert [x.name for x in result.graph.input] == [x.name for x in source.graph.inputs] == ["x"]
    assert "unused" not in [x.name for x in result.graph.initializer]
    assert set(source.graph.initializers) == {"a", "b", "unused"}


def test_an_export_leaves_the_collector_as_it_was(path):
    before = gc.get_threshold()
    stillgraph.export(torch.nn.ReLU(), (torch.ones(2),), path)
    with pytest.raises(stillgraph.StillgraphError):
        stillgraph.export(lambda x: x * x.data_ptr(), (torch.ones(2),), path)
    assert gc.get_threshold() == before
