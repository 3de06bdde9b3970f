"""An LSTM or a GRU is one operator, whatever its length and batch."""

import onnx
import pytest
import torch
from support import judge, serving
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stillgraph

FRAMES = {"dynamic_axes": {"x": {1: "frames"}}, "capacity": {"frames": 2000}}
SAMPLES = [(torch.randn(1, n, 3, generator=torch.Generator().manual_seed(n)),) for n in (7, 1, 12)]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def built(kind, **options):
    torch.manual_seed(0)
    layer = kind(3, 4, batch_first=True, **options).eval()
    return lambda x: layer(x)


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_varying_length(kind, is_batched, path):
    result = serving.check(
        lambda: built(kind, num_layers=2, bidirectional=True), SAMPLES, path, dynamic_batch=is_batched, **FRAMES
    )
    assert operators(path).count(kind.__name__) == 2 and result.nodes < 150


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_several_lengths(kind, path):
    layer = kind(3, 4, bias=False, bidirectional=True).eval()

    def model(x, lengths):
        packed, last = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(packed)[0], last

    samples = [
        (torch.randn(6, 3, 3), torch.tensor(lengths)) for lengths in ([2, 6, 3], [1, 1, 1], [4, 2, 5], [0, 2, 2])
    ]
    judge.check(model, samples, path)
    assert operators(path).count(kind.__name__) == 1


@pytest.mark.parametrize(
    ("kind", "options", "target"),
    [
        (nn.LSTM, {"proj_size": 2}, None),
        (nn.RNN, {"nonlinearity": "relu"}, None),
        (nn.GRU, {"bidirectional": True}, "tract"),
    ],
)
def test_what_has_no_operator_there_is_unrolled(kind, options, target, path):
    serving.check(lambda: built(kind, **options), SAMPLES, path, target=target, **FRAMES | {"capacity": 12})
    assert not {"LSTM", "GRU", "RNN"} & set(operators(path))


def test_too_many_steps_to_unroll_are_refused(path):
    with pytest.raises(stillgraph.StillgraphError, match="more than 1,024 steps"):
        stillgraph.export(built(nn.RNN), SAMPLES[0], path, **FRAMES)
