"""Paths whose results differ in form: None for a tensor, a missing key, another dtype."""

import json

import numpy as np
import onnx
import pytest
import torch
from support import judge, ordinary
from torch import nn

import stillgraph

RIGHT = ordinary.Programs()
ROWS = [(torch.rand(12, 5, generator=torch.Generator().manual_seed(1)) * scale,) for scale in (1, 0.5, 2)]


def detect(rows):
    found = rows[rows[:, 4] > 0.8]
    return [found if len(found) else None]


@RIGHT
def none_for_the_whole(x):
    return (x * 2, x.argmax()) if x[0] > 0 else None


@RIGHT
def none_for_one_image(x):
    return [row[row > 0] if row[0] > 0 else None for row in (x[:4], x[1:], x[2:])]


@RIGHT
def a_missing_key(x):
    return {"all": x} | ({"masks": x > 0} if x[1] > 0 else {}) | ({"best": x.max()} if x[2] > 0 else {})


@RIGHT
def an_empty_list(x):
    return [] if x[0] < 0 else [{"boxes": x[x > 0]}]


@RIGHT
def a_list_of_any_length(x):
    return [value * 2 for value in x[:3] if value > 0]


@RIGHT
def an_empty_tensor_of_another_rank(x):
    return torch.empty(0) if x[0] < 0 else x.reshape(2, 3)


@pytest.mark.parametrize("program", RIGHT)
def test_right(program, path):
    ordinary.assert_right(program, path)


@pytest.mark.parametrize("example", [0, 1])
def test_load_gives_none_whichever_the_example_shows(example, path):
    assert stillgraph.export(detect, ROWS[example], path, samples=ROWS).report.passed
    manifest, model = judge.File(path).manifest, stillgraph.load(path)
    assert manifest["format"] == 3
    assert manifest["outputs"] == [{"name": "output", "counts": ["count", None], "present": "found", "place": "[0]"}]
    assert list(model(ROWS[1][0].numpy())) == [None]
    assert repr(model(ROWS[1][0].numpy())) == "Outputs(output=None, exact=True)"
    np.testing.assert_array_equal(model(ROWS[0][0].numpy())[0], detect(*ROWS[0])[0])


def test_a_file_that_has_seen_only_none_has_proven_little(path):
    assert stillgraph.export(detect, ROWS[1], path).report.verdict == "unknown"


def test_names_go_to_the_tensors_that_the_example_shows(path):
    def model(x):
        return (x - 1 if x[0] < 0 else None), x + 1

    stillgraph.export(model, (torch.ones(2),), path, output_names=["more"])
    assert stillgraph.load(path)(-np.ones(2, np.float32))["more"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("early", "main", "wide"),
    [
        (torch.ones(1, dtype=torch.int32), torch.int64, "int64"),
        (torch.empty(0), torch.int64, "int64"),
        (torch.full((1,), -1.0), torch.int32, "float32"),
        (torch.ones(1, dtype=torch.uint8), torch.bool, "uint8"),
    ],
)
def test_sides_of_two_dtypes_give_the_wider(early, main, wide, path):
    def model(x):
        return early.clone() if x[0] < 0 else x.to(main)

    assert stillgraph.export(model, ordinary.SAMPLES[0], path, samples=ordinary.SAMPLES).report.passed
    for (x,) in ordinary.SAMPLES:
        (got,) = stillgraph.load(path)(x.numpy())
        assert (got.dtype, got.tolist()) == (wide, model(x).tolist())


def test_an_integer_that_the_wider_dtype_would_round_is_flagged(path):
    result = stillgraph.export(lambda x: x.float() / 2 if x[0] < 0 else x, (torch.tensor([3, 4]),), path)
    assert result.report.passed
    with pytest.raises(stillgraph.InexactError, match="too large an integer"):
        stillgraph.load(path)(np.array([3, 2**24 + 1]))


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda x: x.mean() if x[0] > 0 else 0.0, "result is 0.0 on one path"),
        (lambda x: {"a": x, "b": -x} if x[0] > 0 else {"b": -x, "a": x}, "in another order"),
    ],
)
def test_what_no_flag_can_tell_is_flagged(model, why, path):
    stillgraph.export(model, (torch.ones(2),), path)
    with pytest.raises(stillgraph.InexactError, match=why):
        stillgraph.load(path)(-np.ones(2, np.float32))


def test_a_file_that_misses_a_result_fails_also_against_a_saved_reference(path, tmp_path):
    stillgraph.export(detect, ROWS[0], path)
    assert stillgraph.verify(detect, path, ROWS, save_reference=tmp_path / "kept.zip").passed
    stillgraph.export(lambda rows: detect(rows * 0.4), ROWS[2], path, verify=False)
    assert stillgraph.verify(detect, path, ROWS[:1], derive=False).verdict == "fail"
    assert stillgraph.verify(tmp_path / "kept.zip", path).verdict == "fail"


def test_the_wrong_key_is_seen(path):
    stillgraph.export(lambda x: {"a": x} if x[0] > 0 else {"b": x}, (torch.ones(2),), path)
    report = stillgraph.verify(lambda x: {"b": x} if x[0] > 0 else {"a": x}, path, [(torch.ones(2),)])
    assert report.verdict == "fail"


def test_a_score_at_the_threshold_may_decide_between_none_and_a_row(path):
    stillgraph.export(detect, ROWS[0], path)
    rows = torch.zeros(12, 5).index_fill_(0, torch.tensor([3]), 0.8 + 1e-7)
    report = stillgraph.verify(lambda rows: detect(rows - 2e-7), path, [(rows,)], derive=False)
    assert [sample.status for sample in report.samples] == ["pass"]
    assert report.samples[0].excused


def test_in_a_batch_each_item_has_its_own_flag(path):
    batch = torch.stack([rows for (rows,) in ROWS])
    stillgraph.export(lambda x: [detect(rows)[0] for rows in x], (batch,), path, dynamic_batch=True)
    assert [outputs[0] is None for outputs in stillgraph.load(path)(batch.numpy())] == [False, True, False]


def test_in_float16(path):
    layer = nn.Linear(5, 8)
    model = lambda rows: None if (found := detect(rows)[0]) is None else layer(found)  # noqa: E731
    assert stillgraph.export(model, ROWS[0], path, samples=ROWS, precision="float16").report.agreement > 0.99


def test_a_flag_that_the_graph_lacks_is_damage(path):
    stillgraph.export(detect, ROWS[0], path)
    model = onnx.load(path)
    manifest = json.loads(model.metadata_props[0].value)
    manifest["outputs"][0]["present"] = "seen"
    model.metadata_props[0].value = json.dumps(manifest)
    onnx.save(model, path)
    with pytest.raises(stillgraph.StillgraphError, match="present names the output 'seen'"):
        stillgraph.load(path)


TRUE_OF_NO_ROWS = [
    "rows.isfinite().all()",
    "rows.isfinite().all(0).all()",
    "~rows.isnan().any()",
    "~rows.isnan().any(1).any()",
    "rows.amax(1).sum() < 1e3",
    "rows.argmax(1).sum() < 1e3",
    "rows.softmax(0).sum() < 1e3",
    "rows.cumsum(0).sum() < 1e3",
    "rows.prod(0).sum() > -1e3",
    "rows.sort(0).values.sum() < 1e3",
    "rows.topk(2).values.sum() < 1e3",
    "rows.norm() < 1e3",
    "rows.norm(1, 0).amax() < 1e3",
    "rows.logsumexp(0).amax() < 1e3",
    "(rows @ rows.T).sum() < 1e3",
    "len(rows[:, 0].unique()) < 1e3",
    "torch.equal(rows, rows + 0)",
    "torch.allclose(rows, rows + 0)",
]


@pytest.mark.parametrize("condition", TRUE_OF_NO_ROWS)
def test_an_example_in_which_nothing_is_found_passes_the_models_checks(condition, path):
    text = f"def model(x, keep):\n    rows = x[keep]\n    assert {condition}\n    return rows"
    exec(compile(text, "m.py", "exec"), names := {"torch": torch})
    judge.check(names["model"], judge.filtered_samples(counts=(0, 3, 10)), path)
