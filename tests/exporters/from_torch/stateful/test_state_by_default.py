"""With no option, what a later call reads is carried or refused, and what none reads is no state."""

import collections
import functools
import heapq
import itertools
import warnings

import numpy as np
import pytest
import torch
from support import judge, serving
from torch import nn

import stillgraph

X = torch.tensor([1.0, -2.0, 3.0])
STREAM = [(X * factor,) for factor in (1, 2, -1, 2000, 0.5, -3, 1)]
TABLE = torch.arange(3.0)


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.weight, self.body = nn.Parameter(torch.tensor([0.5, 1.5, -2.0])), body
        self.calls, self.history, self.last, self.is_ready = 0, [], None, False
        self.window = collections.deque(maxlen=3)
        self.other = nn.Identity()
        self.other.recent = self.window
        self.count_recent = functools.partial(len, self.window)

    def forward(self, x):
        return self.body(self, x)


CARRIED, STATELESS, REFUSED = [], [], []


def _listed(cases, name):
    def add(body):
        cases.append(pytest.param(body, name, id=body.__name__))
        return body

    return add


carries, is_refused = functools.partial(_listed, CARRIED), functools.partial(_listed, REFUSED)


@carries("self.mean")
def running_average(self, x):
    return x - self.mean.lerp_(x, 0.1)


@carries("self.mean")
def running_maximum(self, x):
    self.mean = torch.maximum(self.mean, x)
    return x / (self.mean + 1)


@carries("self.weight")
def decaying_weight(self, x):
    self.weight.data *= 0.5
    return x * self.weight


@carries("self.weight")
def weight_with_new_memory(self, x):
    self.weight.data = self.weight.data * 0.5
    return x * self.weight


@carries("self.calls")
def warming_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 4 else x


@carries("self.is_ready")
def only_the_first_call_differs(self, x):
    was_ready, self.is_ready = self.is_ready, True
    return x * 2 if was_ready else x


@carries("self.last")
def falling_back(self, x):
    result = self.last if self.last is not None and x.abs().max() > 1000 else x
    self.last = x
    return result


@carries("self.mean")
def on_another_side(self, x):
    if x[0] > 1000:
        self.mean += 1
    return x + self.mean


@carries("self.window")
def read_by_another_module(self, x):
    self.window.append(x)
    return sum(self.other.recent)


@carries("self.window")
def read_through_partial(self, x):
    self.window.append(x)
    return x * self.count_recent()


@carries("self.window")
def read_by_a_computed_name(self, x):
    self.window.append(x)
    return sum(getattr(self, "".join(["win", "dow"])))


@carries("self.window")
def read_on_another_side(self, x):
    self.window.append(x)
    return self.other.recent[0] if x[0] > 1000 else x


@carries("self.history")
def a_list_that_is_made_anew(self, x):
    result = x + len(self.history)
    self.history = [x] * (3 if x[0] > 1000 else 2 if x[0] > 0 else 1)
    return result


@carries("self.history")
def a_list_that_torch_asks_about(self, x):
    result = x * 2 if torch.is_tensor(self.history) else x
    self.history = x if x[0] < 0 else [x] * (2 if x[0] > 1000 else 1)
    return result


@carries("self.last")
def counters_that_appear(self, x):
    self.last, key = self.last or {}, "up" if x[0] > 0 else "down"
    self.last[key] = self.last.get(key, 0) + 1
    return x * self.last[key]


@STATELESS.append
def logging_only(self, x):
    self.calls += 1
    self.last = x
    self.history.append(x)
    return x * 2


@STATELESS.append
def caching(self, x):
    if self.last is None:
        self.last = torch.arange(3.0)
    return x + self.last


@STATELESS.append
def caching_by_shape(self, x):
    if self.last != x.shape:
        self.mean, self.last = torch.arange(x.shape[0]) + 0.5, x.shape
    return x + self.mean


@STATELESS.append
def filling_a_buffer_once(self, x):
    if not self.is_ready:
        self.mean.copy_(TABLE)
        self.is_ready = True
    return x + self.mean


@functools.lru_cache
def grid(size):
    return torch.arange(size) + 0.5


@STATELESS.append
def with_lru_cache(self, x):
    return x + grid(len(x))


@STATELESS.append
def clamping_a_weight(self, x):
    self.weight.data.clamp_(-1, 1)
    return x * self.weight


@STATELESS.append
def pruning_a_weight(self, x):
    self.weight.data = self.weight.data * (TABLE > 0)
    return x * self.weight


@STATELESS.append
def writing_before_reading(self, x):
    self.last = x * 2
    return x + self.last + self.mean.copy_(x)


@STATELESS.append
def keeping_what_no_tensor_holds(self, x):
    self.last = {"kept": [value for value in x if value > 0], "name": object(), "view": self.mean.copy_(x)[1:]}
    return x * len(self.last["kept"])


@is_refused("self.history")
def smoothing_over_a_list_that_grows(self, x):
    self.history.append(x)
    return torch.stack(self.history[-3:]).mean(0)


@is_refused("self.last")
def text(self, x):
    self.last = (self.last or "") + "a"
    return x * len(self.last)


@is_refused("self.last")
def an_array(self, x):
    self.last = np.ones(3, np.float32) if self.last is None else self.last * 2
    return x * torch.from_numpy(self.last)


@is_refused("self.last")
def a_counter_that_the_first_call_makes(self, x):
    self.last = self.last or itertools.count()
    return x * next(self.last)


@is_refused("self.history")
def a_list_that_c_code_reads(self, x):
    heapq.heappush(self.history, 1)
    return x * sum(self.history)


def _assert_as_new(model):
    torch.testing.assert_close(model.state_dict(), Stateful(None).state_dict(), rtol=0, atol=0)
    assert (model.calls, model.history, model.last, list(model.window)) == (0, [], None, [])


@pytest.mark.parametrize(("body", "name"), CARRIED)
def test_what_a_later_call_reads_is_carried(body, name, path):
    model = Stateful(body)
    result = stillgraph.export(model, (X,), path)
    _assert_as_new(model)
    assert any(source.startswith(name) for source in result.state) and f"State: {name}" in str(result)
    assert set(serving.outcomes(serving.RawFile(path), lambda: Stateful(body), [[x] for x in STREAM])) == {"exact"}


@pytest.mark.parametrize("body", STATELESS)
def test_what_changes_no_later_answer_is_no_state(body, path):
    result = judge.check(Stateful(body), STREAM, path)
    assert "state" not in judge.File(path).manifest and not any("state" in warning for warning in result.warnings)
    with warnings.catch_warnings(action="error"):
        assert stillgraph.verify(Stateful(body), path, [X]).passed


@pytest.mark.parametrize(("body", "match"), REFUSED)
def test_what_cannot_be_carried_is_refused(body, match, path):
    model = Stateful(body)
    with pytest.raises(stillgraph.StillgraphError, match=rf"(?s){match}.*stateful=False"):
        stillgraph.export(model, (X,), path)
    _assert_as_new(model)


@pytest.mark.parametrize("body", [case.values[0] for case in (*CARRIED[:3], *REFUSED[:2])])
def test_each_call_is_a_first_one_on_request(body, path):
    assert stillgraph.export(Stateful(body), (X,), path, stateful=False).state == []
    assert {judge.File(path).outcome(Stateful(body), sample) for sample in STREAM} == {"exact"}
    assert stillgraph.verify(Stateful(body), path, [X]).passed


def test_a_file_in_which_the_state_was_frozen_fails(path):
    stillgraph.export(lambda x: x - x * 0.1, (X,), path)
    report = stillgraph.verify(Stateful(running_average), path, [X])
    assert report.verdict == "fail" and "self.mean, and the file has no state" in report.summary
    assert stillgraph.verify(Stateful(running_average), path, [X], stateful=False).passed


def test_a_list_that_a_default_argument_holds(path):
    def build():
        window = collections.deque(maxlen=2)

        def total(items=window):
            return sum(items)

        def model(x):
            window.append(x)
            return total()

        return model

    assert serving.check(build, STREAM, path).state


STEP = 0


def test_a_global_is_carried_and_put_back(path):
    def model(x):
        global STEP
        STEP += 1
        return x * STEP

    assert stillgraph.export(model, (X,), path).state == ["STEP"] and STEP == 0
    loaded = stillgraph.load(path)
    assert [loaded(X)[0][0] for _ in range(3)] == [1, 2, 3]


def _numbers():
    yield from itertools.count(1)


@pytest.mark.parametrize(
    "make", [lambda: itertools.count(1), lambda: itertools.cycle([1, 2]), lambda: iter(range(1, 99)), _numbers]
)
@pytest.mark.parametrize("threshold", [0, 1000])
def test_an_iterator_is_refused_by_name(make, threshold, path):
    model = Stateful(lambda self, x: x * next(self.ids) if x[0] > threshold else x)
    model.ids = make()
    with pytest.raises(stillgraph.StillgraphError, match=r"self\.ids"):
        stillgraph.export(model, (X,), path)
    assert make is _numbers or next(model.ids) == 1  # a generator cannot be put back


def test_a_stream_stays_flagged_after_a_side_that_is_not_in_the_graph(path):
    def recalibrating(self, x):
        if x.abs().max() > 1000:
            self.mean = torch.from_numpy(np.i0(x.numpy()))
        return x - self.mean

    assert "until a reset" in stillgraph.export(Stateful(recalibrating), (X,), path).warnings[-1]
    loaded = stillgraph.load(path, on_inexact="return")
    assert [loaded(x).exact for x in (X, X * 2000, X, X)] == [True, False, False, False]
    loaded.reset()
    assert loaded(X).exact


def test_a_side_that_is_not_in_the_graph_and_stores_nothing_makes_no_stream(path):
    stillgraph.export(Stateful(lambda self, x: torch.tensor(np.i0(x.numpy())) if x[0] > 1000 else x), (X,), path)
    loaded = stillgraph.load(path, on_inexact="return")
    assert [loaded(x).exact for x in (X, X * 2000, X)] == [True, False, True]


def test_a_library_that_installs_hooks_on_its_first_call(path):
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=2, hidden_size=16, num_attention_heads=2, intermediate_size=16, vocab_size=9)
    bert = BertModel(config).eval()
    samples = [(torch.randint(9, (1, 5)),) for _ in range(3)]
    assert not judge.check(lambda ids: bert(ids, output_hidden_states=True).hidden_states, samples, path).state


def _grid(x):
    return torch.arange(x.shape[0])[:, None] * 100.0 + torch.arange(x.shape[1])


def _halved(x):
    return nn.functional.max_pool2d(x[None], 2, ceil_mode=True)[0]


def keyed_by_a_shape(self, x):
    if self.last != x.shape:
        self.mean, self.last = _grid(x).flatten(), x.shape
    return x.flatten() + self.mean


def keyed_by_its_own_shape_at_each_level(self, x):
    levels = [x, _halved(x), _halved(_halved(x))]
    self.history += [torch.empty(0)] * (3 - len(self.history))
    for at, level in enumerate(levels):
        if self.history[at].shape != level.shape:
            self.history[at] = _grid(level)
    return [level + grid for level, grid in zip(levels, self.history, strict=True)]


def one_key_for_all_levels(self, x):
    levels = [_halved(x), _halved(_halved(x))]
    if self.last != levels[0].shape:
        self.mean, self.last = torch.cat([_grid(level).flatten() for level in levels]), levels[0].shape
    return torch.cat([level.flatten() for level in levels]) + self.mean


def a_key_that_misses_a_size(self, x):
    if self.calls != x.shape[0]:
        self.mean, self.calls = _grid(x).sum(1), x.shape[0]
    return x.sum(1) + self.mean


def a_key_that_is_too_coarse(self, x):
    if self.last != _halved(x).shape:
        self.mean, self.last = _grid(x).sum()[None], _halved(x).shape
    return x + self.mean


def a_table_that_only_grows(self, x):
    if x.numel() * 100 > self.calls:
        self.mean, self.calls = torch.arange(x.numel() * 100) / 8, x.numel() * 100
    return x.flatten() + self.mean[-x.numel() :]


def telling_a_new_size(self, x):
    is_new, self.calls = self.calls != len(x), len(x)
    return -x if is_new else x


@pytest.mark.parametrize(
    ("body", "is_state"),
    [
        (keyed_by_a_shape, False),
        (keyed_by_its_own_shape_at_each_level, False),
        (one_key_for_all_levels, False),
        (a_key_that_misses_a_size, True),
        (a_key_that_is_too_coarse, True),
        (a_table_that_only_grows, True),
        (telling_a_new_size, True),
    ],
)
def test_a_cache_whose_key_is_a_varying_size(body, is_state, path):
    samples = [(torch.randn(size),) for size in [(5, 6), (5, 6), (5, 3), (6, 4), (5, 4), (8, 8), (1, 1)]]
    options = {"dynamic_axes": {"x": {0: "rows", 1: "columns"}}, "capacity": {"rows": 8, "columns": 8}}
    assert bool(serving.check(lambda: Stateful(body), samples, path, **options).state) == is_state


def test_state_behind_any_photo(path):
    def difference(self, image):
        change, self.last = image.mean((1, 2)) - self.last, image.mean((1, 2))
        return change

    model, white = Stateful(difference), np.full((8, 8, 3), 255, np.uint8)
    model.last = torch.zeros(3)
    assert stillgraph.export(model, (torch.rand(3, 8, 8),), path, any_photo=(16, 16)).state == ["self.last"]
    run = stillgraph.load(path)
    assert [run(white)[0].tolist() for _ in range(2)] == [[1] * 3, [0] * 3] and model.last.tolist() == [0] * 3
