"""Objects as arguments and results, and what a model learns from outside."""

import collections
import dataclasses
import datetime
import decimal
import functools
import itertools
import random
import secrets
import time
import types

import cv2
import numpy as np
import pytest
import torch
from support import judge
from torch import nn
from torchvision import tv_tensors

import stillgraph

X = torch.tensor([1.0, -2.0, 3.0])


@dataclasses.dataclass(frozen=True, slots=True)
class Camera:
    shift: torch.Tensor
    scale: torch.Tensor


class Layer:
    def __init__(self, keys, cache):
        self.keys, self.cache, self.steps = keys, cache, 0


class Cache:
    def __init__(self, *keys):
        self.layers = [Layer(tensor, self) for tensor in keys]


class Options(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def step(cache):
    for layer in cache.layers:
        layer.keys, layer.steps = torch.cat([layer.keys, layer.cache.layers[0].keys]), layer.steps + 1
    return cache.layers[1].keys * cache.layers[1].steps if cache.layers[0].keys[0] > 0 else cache.layers[0].keys


@pytest.mark.parametrize(
    ("pack", "model", "names"),
    [
        (Camera, lambda camera: camera.shift - camera.scale, ["shift", "scale"]),
        (Cache, step, ["keys_0", "keys_1"]),
        (lambda a, b: collections.UserDict(a=a, b=[b]), lambda batch: batch["a"] - batch["b"][0], ["a", "b"]),
        (lambda a, b: Options(a=a, b=b), lambda options: options.a - options["b"], ["a", "b"]),
        (
            lambda a, b: types.SimpleNamespace(a=a, inner=Camera(b, b)),
            lambda o: o.a - o.inner.scale,
            ["a", "shift", "scale"],
        ),
    ],
)
def test_tensors_inside_objects_are_inputs(pack, model, names, path):
    example = pack(X, X + 1)
    result = stillgraph.export(model, (example,), path, samples=[(pack(-X, X * 3),)])
    run, other = stillgraph.load(path), [X * 5, X.flip(0), X.flip(0)][: len(names)]
    assert run.input_names == names and result.report.passed and not result.warnings
    np.testing.assert_array_equal(run(*other)[0], model(pack(*other[:2])))
    torch.testing.assert_close(model(example), model(pack(X, X + 1)))


def test_an_object_without_tensors_is_fresh_in_each_run_and_left_as_it_was(path):
    def model(x, cache):
        cache.items.append(x * 2 if x[0] > 0 else x)
        return torch.cat(cache.items)

    cache = types.SimpleNamespace(items=[])
    stillgraph.export(model, (X, cache), path)
    assert cache.items == []
    np.testing.assert_array_equal(stillgraph.load(path)(-X)[0], -X)


def test_an_array_inside_an_object_is_an_input(path):
    options = types.SimpleNamespace(mean=np.ones(3, np.float32))
    stillgraph.export(lambda x, options: x - torch.tensor(options.mean), (X, options), path)
    assert stillgraph.load(path)(X, mean=2 * options.mean)[0].tolist() == (X - 2).tolist()


def test_tensors_inside_a_result_are_outputs(path):
    stillgraph.export(lambda x: (x, Cache(x * 2)), (X,), path)
    assert stillgraph.load(path)(X).names == ["output", "keys"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: (x, None), lambda x: (None, x)),
        (lambda x: {"cat": {"score": x}}, lambda x: {"dog": {"score": x}}),
        (lambda x: {3: x}, lambda x: {5: x}),
        (lambda x: [[x], []], lambda x: [[], [x]]),
    ],
)
def test_a_tensor_in_another_place_of_the_result_is_another_output(first, second, path):
    stillgraph.export(lambda x: first(x) if x[0] > 0 else second(x), (X,), path)
    run = stillgraph.load(path)
    assert [[output is None for output in run(x)] for x in (X, -X)] == [[False, True], [True, False]]


@pytest.mark.parametrize("labels", [(1, 2), ("cat", None), ([], [0]), (Camera(0, 1), Camera(1, 0))])
def test_a_label_that_a_branch_chooses_is_named(labels, path):
    result = stillgraph.export(lambda x: (x, labels[0] if x[0] > 0 else labels[1]), (X,), path)
    assert "result[1]" in result.warnings[-1] and "as a branch decides" in result.warnings[-1]


def test_a_container_that_a_branch_chooses_is_named(path):
    result = stillgraph.export(lambda x: (x, [] if x[0] > 0 else {}), (X,), path)
    assert "other containers" in result.warnings[-1]


def test_looking_up_an_operator_is_no_state(path, monkeypatch):
    monkeypatch.delitem(vars(torch.ops.aten), "hardswish")
    assert judge.check(lambda x: torch.ops.aten.hardswish(x), [(X,)], path).warnings == []


def test_an_embedding_that_rescales_its_rows_is_left_as_it_was(path):
    model = nn.Embedding(4, 8, max_norm=1.0)
    before = model.weight.detach().clone()
    stillgraph.export(model, (torch.tensor([1, 2]),), path)
    assert torch.equal(model.weight, before)
    file = judge.File(path)
    for ids in ([1, 2], [3, 3], [0, 1], [-1, 0]):
        assert file.outcome(model, (torch.tensor(ids),)) == ("raises" if -1 in ids else "exact")


def experts_model(on_run):
    layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(64))

    def model(tokens, choice):
        on_run()
        out = torch.zeros(5, 3)
        for number, layer in enumerate(layers):
            if (routed := choice == number).any():
                out[routed] += layer(tokens[routed])
        return out

    return model


def test_64_idle_experts_cost_a_few_runs(path):
    runs = 0

    def count():
        nonlocal runs
        runs += 1

    samples = [(torch.randn(5, 3), torch.randint(64, (5,))) for _ in range(4)]
    stillgraph.export(model := experts_model(count), samples[0], path, verify=False)
    assert runs <= 12
    assert {judge.File(path).outcome(model, sample) for sample in samples} == {"exact"}


def test_the_decimal_context_lets_paths_join_only_where_it_is_equal(path):
    def model(x):
        decimal.getcontext().prec = 9
        for value in x:
            if value > 0:
                x = x + 1
        if x[0] > 0:
            decimal.getcontext().prec = 2
        return x * decimal.getcontext().prec if x[1] > 0 else x

    samples = [(torch.tensor([a, b, 1.0, -1.0, 1.0, -1.0]),) for a, b in itertools.product([9.0, -9.0], repeat=2)]
    with decimal.localcontext():
        stillgraph.export(model, samples[0], path, verify=False, max_paths=40)
        assert {judge.File(path).outcome(model, sample) for sample in samples} == {"exact"}


def test_an_object_that_cannot_be_seen_into_keeps_paths_apart_and_is_named(path):
    hidden = memoryview(bytearray(1))

    def model(x):
        for value in x:
            hidden[0] = 1 if value > 0 else 0
        return x * hidden[0]

    samples = [(torch.tensor(signs),) for signs in itertools.product([1.0, -1.0], repeat=3)]
    judge.check(model, samples, path)
    assert "hidden, a memoryview" in stillgraph.export(model, samples[0], path, max_paths=4).warnings[-1]


GENERATOR, OWN = np.random.default_rng(0), random.Random(0)
DRAWS = [
    lambda x: x * random.random() if x[0] < 0 else x,
    lambda x: x * random.choice([1, 2]) if x[0] > 0 else x,
    lambda x: x * OWN.gauss(0, 1) if x[0] < 0 else x,
    lambda x: x * random.Random().random() if x[0] < 0 else x,
    lambda x: x * np.random.rand() if x[0] < 0 else x,
    lambda x: x * GENERATOR.normal() if x[0] < 0 else x,
    lambda x: x * np.random.default_rng().random() if x[0] < 0 else x,
    lambda x: x * secrets.randbelow(9) if x[0] < 0 else x,
]


@pytest.mark.parametrize("model", DRAWS)
def test_a_draw_on_any_path_is_refused(model, path):
    with pytest.raises(stillgraph.StillgraphError, match=rf"(?s)random numbers.*py:{model.__code__.co_firstlineno},"):
        stillgraph.export(model, (X,), path)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * time.time() if x[0] < 0 else x,
        lambda x: x * 2 if int(time.monotonic()) % 2 else x,
        lambda x: x + torch.tensor(time.perf_counter_ns() % 7),
        lambda x: x * datetime.datetime.now().hour,
        lambda x: x * time.localtime().tm_min,
    ],
)
def test_a_result_that_depends_on_a_clock_is_refused(model, path):
    with pytest.raises(
        stillgraph.StillgraphError, match=rf"(?s)a file has no clock.*py:{model.__code__.co_firstlineno},"
    ):
        stillgraph.export(model, (X,), path)


def test_a_clock_may_be_logged(path):
    timings = []

    def model(x):
        started = time.perf_counter()
        y = x * 2 if x[0] > 0 else x
        timings.append(time.perf_counter() - started)
        print(f"{datetime.datetime.now()}: took {(time.perf_counter() - started) * 1e3:.1f} ms")
        return y

    assert not judge.check(model, [(X,), (-X,)], path).state
    assert all(type(seconds) is float for seconds in timings)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.neg() if func is torch.Tensor.relu else result


@pytest.mark.parametrize(
    ("model", "example"),
    [
        (lambda x: x.relu() if x[0] < 0 else x, X.as_subclass(Negating)),
        (lambda x: x * (2 if x[0] < 0 and isinstance(x, tv_tensors.Mask) else 1), tv_tensors.Mask(X)),
    ],
)
def test_an_input_whose_class_matters_is_refused(model, example, path):
    with pytest.raises(stillgraph.StillgraphError, match=f"input x has the class {type(example).__name__}"):
        stillgraph.export(model, (example,), path)


@pytest.mark.parametrize("kind", [tv_tensors.Image, nn.Parameter])
def test_an_input_whose_class_does_not_matter(kind, path):
    assert not judge.check(lambda image: image * 2, [(kind(torch.ones(1, 2, 2)),)], path).warnings


def test_a_lazy_module(path):
    model = nn.Sequential(nn.LazyLinear(2), nn.ReLU())
    assert stillgraph.export(model, (X,), path).report.passed
    assert judge.File(path).outcome(model, (-X,)) == "exact"


def export_aware(x):
    return x * 2 if torch.onnx.is_in_onnx_export() else x


def test_code_that_asks_whether_it_is_exported(path):
    (warning,) = stillgraph.export(export_aware, (X,), path).warnings
    assert f"py:{export_aware.__code__.co_firstlineno + 1} asks" in warning and "in_onnx_export=True" in warning
    np.testing.assert_array_equal(stillgraph.load(path)(X)[0], X)

    assert stillgraph.export(export_aware, (X,), path, in_onnx_export=True).warnings == []
    np.testing.assert_array_equal(stillgraph.load(path)(X)[0], X * 2)
    assert stillgraph.verify(export_aware, path, [X], in_onnx_export=True).passed
    assert stillgraph.verify(export_aware, path, [X]).verdict == "fail" and not torch.onnx.is_in_onnx_export()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def symbolic(graph, x):
        return graph.op("custom::Doubled", x)


def test_a_symbolic_that_is_not_used_is_named(path):
    def model(x):
        return Doubled.apply(x)

    (warning,) = judge.check(model, [(X,)], path).warnings
    assert f"py:{model.__code__.co_firstlineno + 1} calls Doubled" in warning


def _by_a_call(value):
    cv2.setUseOptimized(value)


@pytest.mark.parametrize("set_it", [_by_a_call, functools.partial(cv2.setUseOptimized)])
def test_state_that_an_extension_keeps_holds_paths_apart(set_it, path):
    def model(x):
        set_it(True) if x[0] > 0 else set_it(False)
        return x * (2 if cv2.useOptimized() else 3) if x[1] > 0 else x

    try:
        judge.check(model, [(torch.tensor(signs),) for signs in itertools.product([1.0, -1.0], repeat=2)], path)
    finally:
        cv2.setUseOptimized(True)
