import numpy as np
import onnx
import pytest
import torch
from support import serving
from support.fuzz import networks
from support.fuzz import run as fuzzer
from torch import nn
from torch.nn import functional as F

import stillgraph
from stillgraph.rewrites.batching import over_batch  # noqa: F401  (its rules register)
from stillgraph.rewrites.batching.mapper import BATCHING_RULES
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.stages import Stage


def rows():
    return [(torch.randn(1, 6, 4) + shift,) for shift in (0, 9, -9, 0.5)]


def test_each_static_primitive_has_a_rule():
    static = {op for op in prims.ALL if op.last_stage >= Stage.STATIC}
    assert static - set(BATCHING_RULES) == {prims.CONSTANT, prims.IOTA}  # they read no input


@pytest.mark.parametrize("piece", range(len(networks.PIECES)))
def test_pieces_of_detectors(piece, path, monkeypatch):
    monkeypatch.setattr(networks, "PIECES", [networks.PIECES[piece]] * 2)
    program = fuzzer.builder(networks, piece)()
    samples = [(image, table[None], scores[None]) for image, table, scores in networks.samples(piece)]
    serving.check(lambda: lambda a, b, c: program(a[:1], b[0], c[0]), samples, path, dynamic_batch=True, verify=False)


def test_a_convolution_sees_the_whole_batch(path):
    model = nn.Sequential(nn.Conv1d(6, 5, 3), nn.BatchNorm1d(5), nn.ReLU(), nn.Flatten(), nn.Linear(10, 3)).eval()
    serving.check(lambda: model, rows(), path, dynamic_batch=True)
    graph = onnx.load(path).graph
    assert [node.input[0] for node in graph.node if node.op_type == "Conv"] == [graph.input[0].name]
    assert [size.dim_param or size.dim_value for size in graph.output[0].type.tensor_type.shape.dim] == ["batch", 3]


def test_a_crowded_item_does_not_spoil_the_others(path):
    stillgraph.export(
        lambda x: [item[item > 0] for item in x], (torch.zeros(1, 5),), path, dynamic_batch=True, capacity=2
    )
    batch = np.float32([[1, 0, 2, 0, 0], [1, 1, 1, 1, 0], [0, 0, 0, 0, 0]])
    answers = stillgraph.load(path, on_inexact="return")(batch)
    assert [(x.exact, x.needed["mask"]) for x in answers] == [(True, 2), (False, 4), (True, 0)]
    assert [answers[0][0].tolist(), answers[2][0].tolist()] == [[1, 2], []]
    with pytest.raises(stillgraph.InexactError, match="of item 1 are not"):
        stillgraph.load(path)(batch)


INDEPENDENT = {
    "rows of all items": lambda x: x[x[..., 0] > 0],
    "rows with their item": lambda x: (x > 0).nonzero(),
    "the batch second": lambda x: x.transpose(0, 1).softmax(0),
    "a list of dicts": lambda x: [{"kept": item[item[:, 0] > 0], "top": item.max()} for item in x],
    "a tensor and a list": lambda x: (x.sum(1), [item[item > 0] for item in x]),
    "rounded otherwise in a batch": lambda x: x * (1.001 if len(x) > 1 else 1),
    "ties broken by a batch's rounding": lambda x: (
        x.sum((1, 2))[:, None] * torch.arange(8) + 1e-30 * (len(x) > 1) * torch.arange(8)
    ).argsort(dim=1, descending=True, stable=True),
    "squeezed": lambda x: x.mean(1).squeeze(),
    "a constant too": lambda x: (x * 2, torch.arange(4)),
    "padded to the longest": lambda x: nn.utils.rnn.pad_sequence([item[item > 0] for item in x], True),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_forms_of_a_batchs_result(name, path):
    serving.check(lambda: INDEPENDENT[name], rows(), path, dynamic_batch=True)


MIXING = {
    "a mean": lambda x: x - x.mean(0),
    "a maximum": lambda x: x / x.abs().max().clamp(min=1),
    "a softmax": lambda x: x.softmax(0),
    "a running sum": lambda x: x.cumsum(0),
    "a norm in training": lambda x: F.batch_norm(x, None, None, training=True),
    "the batch's size": lambda x: x / len(x),
    "the batch's size on blanks": lambda x: x + len(x) * (x == 0).all(2, True).all(1, True),
    "a slight leak": lambda x: x + 0.003 * x.mean(0),
    "pairs": lambda x: (x.flatten(1) @ x.flatten(1).T).sum(1),
}


@pytest.mark.parametrize("name", MIXING)
def test_items_that_affect_each_other_are_refused_by_line(name, path):
    def model(x):
        return MIXING[name](x.tanh() * 3) + 1

    line = MIXING[name].__code__.co_firstlineno
    with pytest.raises(stillgraph.StillgraphError, match=rf"(?s)affect each other.*test_dynamic_batch.py:{line}\b"):
        stillgraph.export(model, rows()[0], path, dynamic_batch=True)
    assert not path.exists()


def test_each_item_has_noise_of_its_own(path):
    stillgraph.export(lambda x: x + torch.rand_like(x), (torch.zeros(2, 3),), path, dynamic_batch=True)
    (first,), (second,) = stillgraph.load(path)(np.zeros((2, 3), np.float32))
    assert first.shape == (1, 3) and not np.isin(first, second).any()


def test_verification_sees_items_that_are_mixed_up(path, monkeypatch):
    from stillgraph.rewrites.batching.mapper import Mapper

    offsets = Mapper.offsets
    monkeypatch.setattr(Mapper, "offsets", lambda self, rows, step, dtype: offsets(self, rows, 0, dtype))
    with pytest.raises(stillgraph.VerificationError, match="mapping over the batch"):
        stillgraph.export(lambda x: x[0][x[0, :, 0] > 0], rows()[0], path, dynamic_batch=True)
