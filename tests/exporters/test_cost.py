"""The export tells what its file costs, and the file stays in the forms that are fast."""

import collections
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from support import judge, serving
from torch import nn
from torch.nn import functional as F

import stillgraph
from stillgraph._verification.references import eager


def fused_operators(path, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    ort.InferenceSession(path, options)
    return collections.Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


def test_a_file_at_its_size_costs_its_macs(path):
    result = stillgraph.export(nn.Linear(8, 8), (torch.randn(4, 8),), path)
    assert (result.cost.macs, result.cost.macs_ratio, result.cost.spare) == (256, 1, [])
    assert result.cost.time_ratio > 0 and "of eager's time" in str(result) and "1.00 of its MACs" in str(result)


def test_above_twice_it_names_the_line_and_the_capacity(path):
    layer = nn.Linear(4, 64)

    def model(x, keep):
        return layer(x[keep]).tanh()

    result = stillgraph.export(model, judge.filtered_samples(200, 4, (5,))[0], path)
    assert result.cost.macs_ratio == 40 and any("test_cost.py:" in x.line for x in result.cost.lines)
    assert "mask has 200 slots, and the example needs 5" in str(result) and "capacity={'mask': (8, 200)}" in str(result)


def test_only_the_side_that_the_example_takes_counts_for_eager(path):
    small, large = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 20), nn.Linear(20, 4))
    result = stillgraph.export(lambda x: small(x) if x.sum() > 0 else large(x), (torch.ones(1, 4),), path)
    assert (result.cost.macs, result.cost.reference_macs) == (176, 16) and "Both sides" in str(result)


def test_with_tiers_it_is_that_of_the_one_that_holds_the_example(path):
    axes = {"input": {0: "n"}}
    result = stillgraph.export(
        nn.Linear(4, 4), (torch.ones(3, 4),), path, dynamic_axes=axes, capacity=(2, 4, 64), verify=False
    )
    assert (result.cost.macs, result.cost.reference_macs, result.cost.time_ratio) == (64, 48, None)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.norms = nn.Embedding(50, 32), nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.parts, self.wide, self.narrow = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)
        self.words.weight.data[:, 3] += 60  # as trained ones have

    def forward(self, ids):
        x = self.words(ids)
        query, key, value = self.parts(x / 30).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = self.norms[0](x + F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return self.norms[1](x + self.narrow(F.gelu(self.wide(x))))


def test_norms_and_gelu_are_fused_and_padding_takes_no_pass_over_the_scores(path, tmp_path):
    samples = [(torch.randint(50, (1, n)),) for n in (5, 1, 40)]
    serving.check(Encoder, samples, path, dynamic_axes={"ids": {1: "t"}}, capacity=40)
    fused = fused_operators(path, tmp_path)
    assert fused["SkipLayerNormalization"] == 2 and not fused["Erf"] and not fused["ReduceSum"]
    assert max(judge.entries_read(path, "Where", 1)) < 4 * 40 * 40


class Layer(nn.Module):
    """As BERT's first version has it."""

    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.words, self.norms = nn.Embedding(50, 32), nn.ModuleList(nn.LayerNorm(32) for _ in range(2))

    def forward(self, ids, mask=None):
        x = self.norms[0](self.words(ids))
        query, key, value = (linear(x).view(1, -1, 4, 8) for linear in self.linears[:3])
        if mask is None:
            mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (query, key, value)))
        else:
            scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) / 8**0.5
            mixed = (scores + (1.0 - mask[:, None, None].float()) * -1e4).softmax(-1) @ value.transpose(1, 2)
        return self.norms[1](self.linears[3](mixed.transpose(1, 2).flatten(2)) + x)


@pytest.mark.parametrize(("is_masked", "through_a_file"), [(False, False), (True, False), (True, True)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_optimiser_for_transformers_finds_attention(is_masked, through_a_file, path, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    model, example = Layer().eval(), (torch.randint(50, (1, 9)), (torch.arange(9)[None] < 7).long())[: 1 + is_masked]
    if through_a_file:  # in which a layer norm is nine operators
        torch.onnx.export(model, example, tmp_path / "source.onnx", dynamo=False, opset_version=14)
    stillgraph.export(tmp_path / "source.onnx" if through_a_file else model, example, path)
    assert sum(node.op_type == "LayerNormalization" for node in onnx.load(path).graph.node) == 2
    fused = optimize_model(str(path), num_heads=4, hidden_size=32, opt_level=0).get_fused_operator_statistics()
    assert (fused["Attention"], fused["SkipLayerNormalization"]) == (1, 1)


@pytest.mark.parametrize("queries", [1, 30])
def test_attention_over_no_keys_or_with_nan(queries, path):
    def model(query, keys):
        return (query @ keys.T / 2).softmax(1) @ keys

    query = torch.randn(queries, 2)
    samples = [(q, torch.randn(n, 2)) for q in (query, query * torch.inf, query * torch.nan) for n in (3, 0, 9)]
    serving.check(lambda: model, samples, path, dynamic_axes={"keys": {0: "n"}}, capacity=9)


def test_int8_products_on_tokens_get_integer_kernels(path, tmp_path):
    samples = [(torch.randint(50, (1, 40)),) for _ in range(4)]
    result = stillgraph.export(Encoder(), samples[0], path, samples=samples[1:], precision="int8")
    fused = fused_operators(path, tmp_path)
    assert fused["QGemm"] == 3 and not fused["Gemm"] and not result.precision.kept


def test_load_takes_threads_and_options(path):
    stillgraph.export(nn.Linear(40, 40), (torch.ones(3, 40),), path, dynamic_axes={"input": {0: "n"}}, capacity=(4, 8))
    options, x = ort.SessionOptions(), np.ones((6, 40), np.float32)
    for _ in range(2):
        tuned = stillgraph.load(path, threads=1, options=options)
        np.testing.assert_allclose(tuned(x)[0], stillgraph.load(path)(x)[0], atol=1e-6)
    assert options.intra_op_num_threads == 1
    for wrong in ({"threads": 0}, {"options": {"threads": 1}}):
        with pytest.raises(stillgraph.StillgraphError, match=next(iter(wrong))):
            stillgraph.load(path, **wrong)


def test_a_gross_difference_fails_after_few_replays(path):
    samples = [(torch.randn(20, 5),)]
    stillgraph.export(lambda x: (x @ x.T).cos(), samples[0], path)
    with mock.patch.object(eager, "_run", wraps=eager._run) as runs:
        report = stillgraph.verify(lambda x: (x @ x.T).sin(), path, samples, derive=False)
    assert report.verdict == "fail" and runs.call_count <= 5
