"""Ordinary code in NumPy, beside torch or alone."""

import copy
import types

import numpy as np
import pytest
import torch
from numpy import array, float32
from support import judge, numpy_sweep, ordinary

import stillgraph
from stillgraph.exporters.from_numpy.rules.registry import NAMES

TABLE = np.arange(12.0).reshape(6, 2)
right, declined = ordinary.Programs(), ordinary.Programs()


@right
def a_write_to_the_array_shows_in_the_tensor(x):
    t = x.clone()
    a = t.numpy()
    a[a < 0] = 0
    t[0] += 1
    torch.from_numpy(np.asarray(a)[2:])[0] = 7
    return t, a


@right
def copies_are_apart(x):
    a = x.numpy()
    copies = [np.array(a), a.copy(), a[[0, 1]], a.flatten(), a[::-1].ravel(), copy.deepcopy(a), a.astype(float32)]
    for one in copies:
        one[0] = 9
    return a, copies


@right
def a_reversed_view_takes_writes(x):
    a = x.numpy().copy().reshape(2, 3)
    a[::-1, ::-2].T[0] = [10, 20]
    return a


@right
def a_reversed_array_makes_no_tensor(x):
    a = x.numpy()
    return torch.from_numpy(a[::-1] if a[0] < 0 and a[1] > 0 else a)


@right
def shortcuts_give_eagers_answer(x):
    a = x.numpy()
    kinds = [isinstance(a, np.ndarray), type(a) is np.ndarray, torch.is_tensor(a), isinstance(a[0], np.floating)]
    kinds += [
        isinstance(a[0], float),
        isinstance(a.sum(dtype=float), float),
        np.isscalar(a[0]),
        isinstance(a.argmax(), int),
    ]
    return array([a[0], a[1]]), np.asarray(float32(x[0].item())), np.array([a, a * 2]), np.array(kinds) * a[0]


@right
def a_real_array_and_its_views_take_data(x):
    out = np.zeros((3, 2))
    column, shared, holder = out[:, 1], torch.from_numpy(out), types.SimpleNamespace(out=out)
    out[x.argmax().item() % 3] = x.numpy()[:2]
    out[0] += x.numpy()[2]
    return column, shared, holder.out


@right
def a_real_array_is_indexed_by_data(x):
    places = (x.numpy() > 0).astype(int)
    return TABLE[places], TABLE[places[0]], TABLE.T.dot(x.numpy()), TABLE[: places.sum()], x * TABLE[:, 0]


@right
def numpy_takes_tensors(x):
    return np.where(x > 0)[0], np.exp(x), np.argsort(x), np.concatenate([x, x]), np.greater(x, 0), x + x.numpy()


@right
def a_tensor_of_one_index_drops_its_axis(x):
    return TABLE[(x[:2] > 0).nonzero()[:, 0]].reshape(-1), x.numpy()[torch.tensor([1])] * np.ones(2)


@right
def scalars_serve_as_numbers(x):
    a = x.numpy()
    count, best = (a > 0).sum(), a.argmax()
    first, second = map(int, a[:2] * 3)
    total = sum(a[k] for k in range(count))
    return (
        x[:count],
        x[best],
        torch.full((2,), a[0]),
        torch.tensor([first, second]),
        torch.tensor(total),
        torch.FloatTensor(a),
    )


@right
def a_mask_of_constants_merges(x):
    a, dropped = np.tile(x.numpy(), 3), np.zeros(18, bool)
    for k in range(17):
        if a[k] > 0 and not dropped[k]:
            dropped[k + 1] = True
    return dropped


@right
def lists_of_rows_and_scalars_merge(x):
    rows, places, pairs = [], [], []
    for k, row in enumerate(np.tile(x.numpy(), 4).reshape(12, 2)):
        if row[0] > 0:
            rows.append(row * 2)
            places.append(np.int32(k))
            pairs.append([row[0], k])
    return np.vstack(rows), np.stack(rows, 1), np.array(places), np.array(pairs), np.concatenate(rows)


@right
def a_loop_ends_on_data(x):
    a = abs(x.numpy()).astype(float)
    while a.sum() > 1:
        a /= 2
    return a


@right
def errors_are_flagged(x):
    a = x.numpy()
    return a[:2][a[:2] < 0].max() * a, a[(a > 0).sum() + 1] * a


@right
def a_result_that_nothing_reads_is_left_out(x):
    spectrum = np.fft.fft(x.numpy())
    kept = types.SimpleNamespace(size=abs(spectrum[1:]) * 2)
    return x * 2 if kept else x


@right
def numbers_as_objects(x):
    rows = np.array([x.numpy().reshape(3, 2)], dtype=object)[0]
    return rows[np.argsort(rows[:, 0] * rows[:, 1])[::-1]].astype(float)


@declined
def a_function_without_a_rule(x):
    return abs(np.fft.fft(x.numpy()))


@declined
def a_question_about_such_a_result(x):
    return x * 2 if np.cov(x.numpy()) > 1 else x


@declined
def a_tuple_holds_the_array_that_is_written(x):
    pair = (np.zeros(6), 1)
    pair[0][:] = x.numpy()
    return pair[0]


@declined
def errors_of_floats_are_raised(x):
    with np.errstate(all="raise"):
        return 1 / x.numpy()


@declined
def the_bytes_are_read(x):
    return x.numpy().view(np.int32)


@declined
def an_error_from_data_is_caught(x):
    a = x.numpy()[:3]
    try:
        return a[a > 0].max() * a
    except ValueError:
        return a


@pytest.mark.parametrize("program", right)
def test_right(program, tmp_path):
    ordinary.assert_right(program, tmp_path / "m.onnx")


@pytest.mark.parametrize("program", declined)
def test_declined(program, tmp_path):
    ordinary.assert_declined(program, tmp_path / "m.onnx")


def test_a_function_of_numpy_alone_is_a_model(tmp_path):
    def model(frame, extra):
        frame[0] = 0
        return {"bright": frame[frame > extra["level"]], "total": np.asarray(frame.sum())}

    frames = np.random.default_rng(0).integers(0, 60000, (3, 4, 5), dtype=np.uint16)
    samples = [(frame, {"level": np.array(30000)}) for frame in frames]
    result = stillgraph.export(model, samples[0], tmp_path / "m.onnx", samples=samples[1:])
    assert result.report.verdict == "pass" and frames[:, 0].any()
    outputs, frame = stillgraph.load(tmp_path / "m.onnx")(frames[2], np.array(100)), frames[2].copy()
    judge.assert_equal(list(outputs), list(model(frame, {"level": 100}).values()))
    np.testing.assert_array_equal(outputs.written["frame"], frame)


class Smoother:
    def __init__(self):
        self.mean, self.best, self.history = np.zeros((6, 1)), np.float32(0), np.zeros((0, 6), np.float32)
        self.hits = np.zeros((6, 2), int)

    def __call__(self, x):
        self.mean[:, 0] += (x - self.mean[:, 0]) / 2
        self.best = max(self.best, x.max())
        self.history = np.vstack([self.history, x[None][x[:1] > 0]])
        row = self.hits[x.argmax()]
        row += 1
        return self.mean.copy(), self.history * self.best, self.hits.copy()


def test_arrays_and_scalars_are_state(tmp_path):
    samples = [(x.numpy(),) for (x,) in ordinary.SAMPLES]
    model = Smoother()
    result = judge.check(model, samples, tmp_path / "m.onnx")
    assert result.report.verdict == "pass"
    assert "phase" not in str(judge.File(tmp_path / "m.onnx").manifest["state"])


def test_float64_on_a_target_without_it_is_told_by_line(tmp_path):
    def model(x):
        narrow = x * 0.5
        return narrow / np.array([2.0, 3.0])

    result = stillgraph.export(model, (np.ones(2, np.float32),), tmp_path / "m.onnx", target="litert")
    (warning,) = (text for text in result.warnings if "float64" in text)
    assert f"at test_arrays.py:{model.__code__.co_firstlineno + 2}." in warning


def test_the_sweep_has_every_function_that_is_followed():
    text, rules = " ".join(numpy_sweep.EXPRESSIONS), {}
    for name, rule in NAMES.items():
        rules.setdefault(id(rule), []).append(name.rpartition(".")[2])
    scalars = {kind.__name__ for kind in np.sctypeDict.values()}
    assert [x for x in rules.values() if not any(f".{name}(" in text or name in scalars for name in x)] == []


@pytest.mark.parametrize("case", numpy_sweep.cases(every=307), ids=str)
def test_a_share_of_the_sweep(case):
    assert numpy_sweep.outcome(case)[0] in ("right", "no reference")
