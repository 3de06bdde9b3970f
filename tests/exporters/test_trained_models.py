"""Models as training leaves them: in train mode, wrapped, pruned, halved or huge."""

import copy

import onnx
import pytest
import torch
import torchvision
from support import judge
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.models.resnet import Bottleneck

import stillgraph
from stillgraph._tools.diff import first_difference


def mlp(norm=nn.Identity):
    return nn.Sequential(nn.Linear(6, 8), norm(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 2))


def se_resnext():
    block = Bottleneck(32, 8, groups=4, base_width=32)
    block.bn3 = nn.Sequential(
        block.bn3, torchvision.ops.SqueezeExcitation(32, 4), torchvision.ops.StochasticDepth(0.5, "row")
    )
    return nn.Sequential(
        nn.Conv2d(3, 32, 3), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(32, 3)
    )


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, dropout=0.3, batch_first=True)

    def forward(self, tokens):
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        out = self.transformer(tokens, tokens, tgt_mask=causal)
        return out.square().mean() if self.training else out


TRAINED = {
    "mlp": (mlp, (4, 6)),
    "mlp with batch norm": (lambda: mlp(nn.BatchNorm1d), (4, 6)),
    "se-resnext": (se_resnext, (2, 3, 9, 9)),
    "transformer": (Translator, (2, 5, 8)),
    "lstm": (lambda: nn.LSTM(6, 7, 2, dropout=0.5, bidirectional=True), (5, 2, 6)),
}


@pytest.mark.parametrize("name", TRAINED)
def test_train_mode_exports_the_inference_graph(name, tmp_path):
    build, shape = TRAINED[name]
    model, x = build(), torch.randn(shape)
    model(x)
    state = copy.deepcopy(model.state_dict())
    stillgraph.export(model, (x,), tmp_path / "train.onnx")
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    inference = build().eval()
    inference.load_state_dict(state)
    judge.check(inference, [(x,), (x.flip(0) * 2,)], tmp_path / "eval.onnx")
    assert first_difference(tmp_path / "train.onnx", tmp_path / "eval.onnx") is None
    operators = {node.op_type for node in onnx.load(tmp_path / "train.onnx").graph.node}
    assert not operators & {"Dropout", "BatchNormalization", "RandomUniformLike", "Bernoulli"}


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_wrappers_of_training(wrap, path):
    model = mlp().eval()
    stillgraph.export(wrap(model), (torch.randn(4, 6),), path)
    assert judge.File(path).outcome(model, (torch.randn(4, 6),)) == "exact"


def test_a_compiled_part_inside_the_model(path):
    judge.check(nn.Sequential(torch.compile(mlp().eval(), backend="eager"), nn.Tanh()), [(torch.randn(4, 6),)], path)


@pytest.mark.parametrize("sparsity", [0.5, 0.000004])
def test_pruning_masks_are_folded(sparsity, tmp_path):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    scales = [(module, "weight") for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for module, _ in scales:
        nn.init.uniform_(module.weight, 0.1, 1.0)
        nn.init.normal_(module.bias)
    prune.global_unstructured(scales, prune.L1Unstructured, amount=sparsity)
    assert sum(int((module.weight_mask == 0).sum()) for module, _ in scales) == round(4800 * sparsity)
    judge.check(model, [(x,)], tmp_path / "masked.onnx")
    assert prune.is_pruned(model)
    for module, name in scales:
        prune.remove(module, name)
    stillgraph.export(model, (x,), tmp_path / "plain.onnx", verify=False)
    assert first_difference(tmp_path / "masked.onnx", tmp_path / "plain.onnx") is None


def test_parametrizations_are_folded(path):
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(6, 8)), parametrizations.spectral_norm(nn.Linear(8, 2))
    )
    judge.check(model.eval(), [(torch.randn(4, 6),)], path)
    assert {node.op_type for node in onnx.load(path).graph.node} == {"Gemm", "Identity"}


def test_half_precision(path):
    model = se_resnext().eval().half()
    judge.check(model, [(torch.randn(2, 3, 9, 9).half(),) for _ in range(2)], path)


@pytest.mark.slow
def test_a_model_above_2_gb(path):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(9)))
    assert stillgraph.export(model, (torch.randn(1, 8192),), path).report.passed
    assert path.with_name("model.onnx.data").stat().st_size > 2**31 > 2**20 > path.stat().st_size


def test_shapes_alone_mixed_with_real_inputs(path):
    def model(x, keep):
        return x[keep].sum(0)

    samples = judge.filtered_samples()
    result = stillgraph.export(model, (torch.empty(10, 4, device="meta"), samples[0][1]), path)
    assert "noise alone" in result.warnings[0]
    assert {judge.File(path).outcome(model, sample) for sample in samples} == {"exact"}
