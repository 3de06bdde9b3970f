"""What a call writes into an argument is an output of the file, apart from the results."""

import copy
import json
import types

import numpy as np
import pytest
import torch
from support import judge

import stillgraph


def rolled(x, cache):
    cache.copy_(cache.roll(1, 0))
    cache[0] = x
    return cache.mean(0)


def on_one_side(x, cache):
    if x[0] < 0:
        cache[1:, 0] += x[:2]
    return x * 2


def where_a_mask_says(x, cache):
    cache[cache[:, 0] > 0] = x
    return x.sum()


def nothing_returned(x, cache):
    cache.add_(x)


def _samples():
    return [(torch.tensor([sign, 2.0, 3.0, 4.0]), torch.randn(3, 4)) for sign in (1.0, -1.0)]


@pytest.mark.parametrize("model", [rolled, on_one_side, where_a_mask_says, nothing_returned])
def test_a_tensor_that_is_written_in_place(model, path):
    example, untouched = copy.deepcopy(samples := _samples())[0], samples[0]
    result = stillgraph.export(model, example, path)
    torch.testing.assert_close(example, untouched, rtol=0, atol=0)
    assert result.written == ["cache"] and not result.state
    judge.assert_static(path)
    assert stillgraph.verify(model, path, samples).passed
    for x, cache in samples:
        outputs = stillgraph.load(path)(x.numpy(), cache.numpy().copy())
        judge.assert_equal([*outputs, outputs.written["cache"]], judge.arrays([model(x, cache), cache]))


def test_a_tensor_that_an_object_gets_in_place_of_its_own(path):
    def step(x, cache):
        cache.keys = torch.cat([cache.keys, x[x[:, 0] > 0]])
        return cache.keys.sum(0)

    x, keys = torch.tensor([[1.0, 2.0], [-1.0, 3.0]]), torch.ones(2, 2)
    result = stillgraph.export(step, (x, types.SimpleNamespace(keys=keys)), path)
    (name,) = result.written
    np.testing.assert_array_equal(stillgraph.load(path)(-x, keys).written[name], torch.cat([keys, -x[1:]]))


def test_a_model_that_writes_to_no_argument(path):
    stillgraph.export(lambda x, cache: cache.clone().add_(x), _samples()[0], path)
    assert stillgraph.load(path)(*_samples()[1]).written == {} and "written" not in judge.File(path).manifest


def test_verification_sees_a_wrong_write(path, tmp_path):
    def other(x, cache):
        result = rolled(x, cache)
        cache[2] = 0
        return result

    stillgraph.export(rolled, _samples()[0], path)
    assert stillgraph.verify(other, path, _samples()).verdict == "fail"
    assert stillgraph.verify(rolled, path, _samples(), save_reference=tmp_path / "reference.zip").passed
    assert stillgraph.verify(tmp_path / "reference.zip", path).passed


def test_a_reference_that_was_saved_without_the_writes(path, tmp_path):
    def returning_the_same(x, cache):
        return rolled(x, cache.clone())

    stillgraph.export(returning_the_same, _samples()[0], path)
    stillgraph.verify(returning_the_same, path, _samples(), save_reference=tmp_path / "reference.zip")
    stillgraph.export(rolled, _samples()[0], path)
    assert stillgraph.verify(tmp_path / "reference.zip", path).passed


def test_with_a_batch_and_a_varying_axis(path):
    def scaled(x):
        return x.mul_(2).sum(1)

    stillgraph.export(
        scaled, (torch.randn(1, 3),), path, dynamic_batch=True, dynamic_axes={"x": {1: "n"}}, capacity={"n": 5}
    )
    answers = stillgraph.load(path)([np.ones(2, np.float32), np.ones(4, np.float32)])
    assert [answer.written["x"].tolist() for answer in answers] == [[[2.0] * 2], [[2.0] * 4]]


def test_a_manifest_that_names_another_output_is_damaged(path):
    import onnx

    stillgraph.export(rolled, _samples()[0], path)
    model = onnx.load(path)
    manifest = json.loads(model.metadata_props[0].value)
    manifest["written"][0]["name"] = "gone"
    model.metadata_props[0].value = json.dumps(manifest)
    onnx.save(model, path)
    with pytest.raises(stillgraph.StillgraphError, match="gone"):
        stillgraph.load(path)
