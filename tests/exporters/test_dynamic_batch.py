import numpy as np
import onnx
import pytest
import torch
import torchvision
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


def each_in_place(x):
    out = torch.zeros_like(x)
    for item in range(len(x)):
        if x[item].mean() > 0.2:
            out[item] = x[item] * 2
    return out


def routed(x):
    tokens = x.reshape(-1, 4)
    choice, out = tokens[:, :3].argmax(1), torch.zeros_like(tokens)
    for expert in range(3):
        if (chosen := choice == expert).any():
            out[chosen] += tokens[chosen] * (expert + 1)
    return out.reshape(x.shape)


def checked(x):
    if x.abs().max() > 100:
        raise ValueError("too large")
    return x * 2


CELL = nn.GRU(4, 3, batch_first=True).requires_grad_(False)


def packed(x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    return CELL(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]


INDEPENDENT = {
    "rows of all items": lambda x: x[x[..., 0] > 0],
    "rows with their item": lambda x: (x > 0).nonzero(),
    "the batch second": lambda x: x.transpose(0, 1).softmax(0),
    "a list of dicts": lambda x: [{"kept": item[item[:, 0] > 0], "top": item.max()} for item in x],
    "a tensor and a list": lambda x: (x.sum(1), [item[item > 0] for item in x]),
    "rounded otherwise in a batch": lambda x: x * (1.001 if len(x) > 1 else 1),
    "folded into the rows": lambda x: F.layer_norm(x.reshape(-1, 4), (4,)).reshape(len(x), -1),
    "folded into the channels": lambda x: F.conv1d(
        x.reshape(1, -1, 4), torch.ones(6 * len(x), 1, 2), groups=6 * len(x)
    ).reshape(-1, 6, 3),
    "by flat indices": lambda x: x.flatten()[x.flatten(1).argmax(1) + 24 * torch.arange(len(x))],
    "by an index of the items": lambda x: x[torch.arange(len(x)), x[..., 0].argmax(1)],
    "through a mask of all items": lambda x: torch.zeros_like(x).index_put((x[..., 0] > 0,), x[x[..., 0] > 0] * 2),
    "split by the counts": lambda x: list((x[x[..., 0] > 0] * 2).split((x[..., 0] > 0).sum(1).tolist())),
    "chosen by their item": lambda x: [
        x[x[..., 0] > 0][(x[..., 0] > 0).nonzero()[:, 0] == item] for item in range(len(x))
    ],
    "sorted and put back": lambda x: (x[order := x.sum((1, 2)).argsort()] * 2)[order.argsort()],
    "in chunks": lambda x: torch.cat([x[start : start + 8].tanh() for start in range(0, len(x), 8)]),
    "a branch for each item": lambda x: torch.stack([item * 2 if item.mean() > 1 else item for item in x]),
    "a branch that writes an item's row": lambda x: each_in_place(x),
    "empty items skipped": lambda x: torch.cat([x[0, :0], *(y[y[:, 0] > 0] for y in x if (y[:, 0] > 0).any())]),
    "a shortcut for a full mask": lambda x: x if (x > -5).all() else torch.where(x > -5, x, 0),
    "a shortcut by the sum": lambda x: x if (x > -5).sum() == x.numel() else x * (x > -5),
    "idle experts skipped": lambda x: routed(x),
    "a test that only raises": lambda x: checked(x),
    "packed": lambda x: packed(x),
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
    "only the items far apart": lambda x: x + F.pad(x[:-8], (0, 0, 0, 0, len(x) - len(x[:-8]), 0)),
    "the size, after a loop over the items": lambda x: (y := torch.stack([*x])) / max(len(y) - 5, 1),
    "a mean": lambda x: x - x.mean(0),
    "a maximum": lambda x: x / x.abs().max().clamp(min=1),
    "a softmax": lambda x: x.softmax(0),
    "a running sum": lambda x: x.cumsum(0),
    "a norm in training": lambda x: F.batch_norm(x, None, None, training=True),
    "the batch's size": lambda x: x / len(x),
    "the batch's size on blanks": lambda x: x + len(x) * (x == 0).all(2, True).all(1, True),
    "a slight leak": lambda x: x + 0.003 * x.mean(0),
    "pairs": lambda x: (x.flatten(1) @ x.flatten(1).T).sum(1),
    # None of the following shows on the example, nor on anything that is made from it.
    "a rescaling for all": lambda x: x / 255 if x.max() > 100 else x,
    "a floor below the peak": lambda x: torch.maximum(x, x.max() - 50),
    "a choice for all": lambda x: torch.where(x.min() < -50, -x, x),
    "a neighbour's values": lambda x: torch.where(x > 50, x.roll(1, 0), x),
    "the first item's scale": lambda x: x / x[0].max().clamp(min=50),
    "trimmed to the longest": lambda x: x[:, : (x[..., 0] < 50).sum(1).max()].mean(1),
    "cut to the longest": lambda x: x[:, : (x[..., 0] < 50).sum(1).max()],
    "noise beside a mean": lambda x: x - x.mean(0) + 1e-6 * torch.randn_like(x),
    "noise beside the size": lambda x: x / len(x) + torch.rand_like(x),
    "shuffled": lambda x: x[torch.rand(len(x)).argsort()],
    "the first rows of all": lambda x: x[x[..., 0] > 50][:20],
    "the best rows of all": lambda x: x[x[..., 0] > 50].sort(0).values,
    "the mean of all rows": lambda x: x[x[..., 0] > 50] - x[x[..., 0] > 50].mean(0),
    "rows in reverse": lambda x: x[x[..., 0] > 50] + x[x[..., 0] > 50].flip(0),
    "a count of all": lambda x: x / (x > 50).sum().clamp(min=1),
    "the size on rare entries": lambda x: x + len(x) * (x > 50),
    "the place on rare entries": lambda x: x + torch.arange(len(x))[:, None, None] * (x > 50),
    "items in the order of a key": lambda x: x[(x > 50).sum((1, 2)).argsort(stable=True)],
    "one table for all": lambda x: torch.zeros(6).index_add(0, (at := x[..., 0].argmax(1)), x[:, 0, 1].relu() // 50)[
        at
    ],
    "NMS over all": lambda x: (y := x[x[..., 0] > 50])[torchvision.ops.nms(y, y[:, 0], 0.5)],
    "the first item decides": lambda x: x * 2 if x[0].max() > 50 else x,
    "a count decides": lambda x: x * 2 if (x > 50).sum() > 30 else x,
}


@pytest.mark.parametrize("name", MIXING)
def test_items_that_affect_each_other_are_refused_by_line(name, path):
    def model(x):
        return MIXING[name](x.tanh() * 3) + 1

    line = MIXING[name].__code__.co_firstlineno
    with pytest.raises(stillgraph.StillgraphError, match=rf"(?s)affect each other.*test_dynamic_batch.py:{line}\b"):
        stillgraph.export(model, rows()[0], path, dynamic_batch=True)
    assert not path.exists()


def test_a_path_for_larger_batches_is_refused(path):
    with pytest.raises(stillgraph.StillgraphError, match=r"(?s)a batch of 9 items.*test_dynamic_batch.py"):
        stillgraph.export(lambda x: x * 2 if len(x) > 8 else x, rows()[0], path, dynamic_batch=True)


def test_a_decision_for_all_items_flags_the_item_that_it_would_change(path):
    def model(x):
        return x.clamp(-50, 50) if x.isinf().any() else x

    stillgraph.export(model, rows()[0], path, dynamic_batch=True)
    batch = torch.ones(3, 6, 4) * torch.tensor([1, 60, torch.inf])[:, None, None]
    answers = stillgraph.load(path, on_inexact="return")(batch.numpy())
    assert [answer.exact for answer in answers] == [True, False, True]
    np.testing.assert_array_equal(np.concatenate([answers[0][0], answers[2][0]]), model(batch)[::2])


def test_an_effect_through_state_that_is_read_late_is_refused(path):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.peak = 0, torch.zeros(())

        def forward(self, x):
            self.calls, self.peak = self.calls + 1, torch.maximum(self.peak, x.max())
            return x / self.peak if self.calls > 100 else x

    with pytest.raises(stillgraph.StillgraphError, match="affect each other"):
        stillgraph.export(Late(), rows()[0], path, dynamic_batch=True)


def test_an_onnx_file_whose_items_affect_each_other_is_refused(path, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 18]> g (float[n,6,4] x) => (float[n,6,4] y) {
        peak = ReduceMax(x) room = Constant<value = float {50}>() floor = Sub(peak, room) y = Max(x, floor) }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "source.onnx")
    with pytest.raises(stillgraph.StillgraphError, match="affect each other"):
        stillgraph.export(source, rows()[0], path, dynamic_batch=True)


@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_the_shortcut_of_transformers_for_a_full_mask(name, path):
    import transformers

    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=32, use_cache=False)
    network = getattr(transformers, f"{name}Model")(config).eval()

    def model(ids, mask):
        return network(input_ids=ids, attention_mask=mask).last_hidden_state

    ids, mask = torch.randint(30, (3, 6)), (torch.arange(6) < torch.tensor([[6], [4], [1]])).long()
    options = {"dynamic_axes": {"ids": {1: "tokens"}, "mask": {1: "tokens"}}, "capacity": {"tokens": 8}}
    stillgraph.export(model, (ids[:1], mask[:1]), path, dynamic_batch=True, **options)
    got = np.concatenate([answer[0] for answer in stillgraph.load(path)(ids.numpy(), mask.numpy())])
    np.testing.assert_allclose(got, model(ids, mask).detach(), atol=1e-5)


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
