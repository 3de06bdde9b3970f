import concurrent.futures
import copy

import numpy as np
import onnx
import pytest
import torch
from support import serving
from torch import nn
from torch.nn import functional as F

import stillgraph


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1, 4))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.keys = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4)), None

    def forward(self, x):
        key = self.project(x)
        self.keys = key if self.keys is None else torch.cat([self.keys, key])
        return (x @ self.keys.T).softmax(-1) @ self.keys


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.LSTM(4, 3, batch_first=True), None

    def forward(self, x):
        y, self.hidden = self.cell(x[:, None], self.hidden)
        return y


class Tracker(nn.Module):
    """Keeps the rows that were seen lately, and numbers the new ones."""

    def __init__(self):
        super().__init__()
        self.places, self.ages, self.next_number = torch.zeros(0), torch.zeros(0, dtype=torch.int64), 0

    def forward(self, x):
        is_young, new = self.ages < 2, x[x > 0]
        numbers = torch.arange(len(new)) + self.next_number
        self.next_number += len(new)
        self.places = torch.cat([self.places[is_young], new])
        self.ages = torch.cat([self.ages[is_young] + 1, torch.zeros_like(numbers)])
        return self.places, numbers


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.log = [], []

    def forward(self, x):
        self.frames = [*self.frames[-2:], x]
        self.log.append(len(self.frames))
        return torch.stack(self.frames).mean(0)


def closure():
    last = torch.zeros(1, 4)

    def change(x):
        nonlocal last
        moved, last = x - last, x
        return moved

    return change


def chunks(count=6):
    return [(torch.randn(1, 4),) for _ in range(count)]


def builder(kind):
    if kind is closure:
        return closure
    model = kind().eval()
    return lambda: copy.deepcopy(model)


@pytest.mark.parametrize("kind", [Total, Cache, Recurrent, Tracker, History, closure])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_stream(kind, is_batched, path):
    if is_batched and kind in (Cache, Tracker):  # there, the rows of a batch would share the state
        with pytest.raises(stillgraph.StillgraphError, match="affect each other"):
            stillgraph.export(kind(), chunks()[0], path, stateful=True, dynamic_batch=True, capacity=16)
        return
    build = builder(kind)
    result = serving.check(build, chunks(), path, stateful=True, dynamic_batch=is_batched, capacity=16)
    assert result.state and not result.warnings
    assert stillgraph.verify(build(), path, chunks()).passed


def test_a_decoder_has_one_network_for_its_first_call_and_the_later_ones(path):
    from decode_tokens import Decoder
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()
    tokens = [(torch.tensor([[token]]),) for token in (3, 7, 7, 41, 0)]
    serving.check(lambda: Decoder(model), tokens, path, stateful=True, capacity=5)
    assert sum(node.op_type == "Gemm" for node in onnx.load(path).graph.node) == 2 * 4 + 1


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_statistics_that_a_norm_tracks(norm, path):
    def build():
        mean, variance = torch.zeros(4), torch.ones(4)
        mode = {"training": True} if norm is F.batch_norm else {}
        return lambda x: (norm(x, mean, variance, **mode), mean + variance)

    serving.check(build, [(torch.randn(2, 4, 3),) for _ in range(3)], path, stateful=True)


def test_the_summary_names_the_state(path):
    model = Total()
    assert "State: self.total" in str(stillgraph.export(model, chunks()[0], path))
    assert model.total.tolist() == [[1.0] * 4]
    assert "no state" in stillgraph.export(nn.ReLU(), chunks()[0], path, stateful=True).warnings[0]


def test_a_stream_that_outgrew_its_capacity_stays_flagged_until_a_reset(path):
    stillgraph.export(Tracker(), (-torch.ones(1, 4),), path, stateful=True, capacity={"state": 4})
    loaded, full = stillgraph.load(path, on_inexact="return"), np.ones((1, 4), np.float32)
    assert [loaded(x).exact for x in (full, full, -full, -full, -full, -full)] == [True] + [False] * 5
    loaded.reset()
    assert loaded(full)[1].tolist() == [0, 1, 2, 3]


def test_streams_and_threads_keep_apart(path):
    stillgraph.export(Total(), chunks()[0], path, stateful=True)
    loaded = stillgraph.load(path)

    def last_of(stream, step):
        return [stream(np.full((1, 4), step, np.float32)) for _ in range(50)][-1][0][0, 0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda step: last_of(loaded.stream(), step), range(4))) == [2, 102, 202, 302]
        assert max(pool.map(lambda _: last_of(loaded, 1), range(4))) == 402


def test_one_item_of_a_batch_is_reset(path):
    stillgraph.export(Total(), chunks()[0], path, stateful=True, dynamic_batch=True)
    loaded, ones = stillgraph.load(path), np.ones((2, 4), np.float32)
    loaded(ones)
    loaded.reset([1])
    assert [answer[0][0, 0] for answer in loaded(ones)] == [6, 4]
    with pytest.raises(stillgraph.StillgraphError, match=r"state of 2 items.*reset"):
        loaded(ones[:1])


def test_state_that_no_tensor_can_hold_is_refused(path):
    class Words(nn.Module):
        text = ""

        def forward(self, x):
            self.text += "a"
            return x * len(self.text)

    with pytest.raises(stillgraph.StillgraphError, match=r"keeps self\.text"):
        stillgraph.export(Words(), chunks()[0], path, stateful=True)


def test_a_saved_reference_holds_the_stream(path, tmp_path):
    stillgraph.export(Total(), chunks()[0], path, stateful=True)
    assert stillgraph.verify(Total(), path, chunks(), save_reference=tmp_path / "stream.zip").passed
    assert stillgraph.verify(tmp_path / "stream.zip", path).passed


def test_verification_sees_state_that_stands_still(path, monkeypatch):
    from stillgraph.rewrites.planning import boundary

    monkeypatch.setattr(
        boundary, "_stored", lambda carried, value, calls: value if carried.counts else carried.port.node
    )
    with pytest.raises(stillgraph.VerificationError):
        stillgraph.export(Total(), chunks()[0], path, stateful=True)


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_with_a_precision(precision, path):
    model = Cache().eval()
    result = stillgraph.export(
        model, chunks()[0], path, samples=chunks(), stateful=True, capacity=9, precision=precision
    )
    assert result.report.agreement > 0.9
    loaded = stillgraph.load(path)
    for (x,) in chunks():
        np.testing.assert_allclose(loaded(x.clamp(-1, 1).numpy())[0], model(x.clamp(-1, 1)).detach(), atol=0.05)
