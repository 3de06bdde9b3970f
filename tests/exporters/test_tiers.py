import copy
import json

import numpy as np
import onnx
import pytest
import torch
from support import judge, serving
from torch import nn

import stillgraph
from stillgraph._runtime import providers, tiers


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(8, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.head(self.trunk(x).sin()[x[..., 0] > 0])


def with_rows(count, length=20):
    x = torch.rand(1, length, 8)
    x[0, count:, 0] = -1
    return (x,)


@pytest.fixture
def runs(monkeypatch):
    """The file of each run, and whether it started from inner tensors."""
    seen, run_batch = [], providers.Session.run_batch

    def noting(self, feeds, **options):
        seen.append((self.path.name, bool(options.get("given"))))
        return run_batch(self, feeds, **options)

    monkeypatch.setattr(providers.Session, "run_batch", noting)
    return seen


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_call_goes_up_without_repeating_the_trunk(is_batched, path, runs):
    model, samples = Heads().eval(), [with_rows(count) for count in (5, 0, 2, 3, 20)]
    result = serving.check(lambda: model, samples, path, capacity={"mask": (2, 8, 20)}, dynamic_batch=is_batched)
    assert {file.name: sizes for file, sizes in result.tiers.items()} == {
        "model.tier1.onnx": {"mask": 2},
        "model.tier2.onnx": {"mask": 8},
    }
    loaded = stillgraph.load(path)
    for count, later in ((2, []), (3, [("model.tier2.onnx", True)]), (9, [("model.onnx", True)])):
        runs.clear()
        loaded(with_rows(count)[0].numpy())
        assert runs == [("model.tier1.onnx", False), *later]


def with_manifest(path, change):
    model = onnx.load(path, load_external_data=False)
    stored = json.loads(model.metadata_props[0].value)
    change(stored)
    model.metadata_props[0].value = json.dumps(stored)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("state", ["whole", "without a tier", "without cuts"])
@pytest.mark.filterwarnings("ignore:.*its tier")
def test_the_manifest_tells_where_a_larger_tier_goes_on(state, path, runs, monkeypatch):
    model, (x,) = Heads().eval(), with_rows(9)
    stillgraph.export(model, with_rows(5), path, capacity={"mask": (2, 8, 20)})
    if state == "without cuts":  # as version 0.2.0 wrote it
        with_manifest(path, lambda stored: stored.pop("cuts"))
    else:
        monkeypatch.delattr(tiers, "find_cuts")
    if state == "without a tier":
        path.with_name("model.tier1.onnx").unlink()
    (rows,) = stillgraph.load(path)(x.numpy())
    assert runs[-1] == ("model.onnx", True)
    np.testing.assert_allclose(rows, model(x).detach(), atol=1e-5)


def test_a_cut_at_a_tensor_that_is_not_there(path):
    stillgraph.export(Heads().eval(), with_rows(5), path, capacity={"mask": (2, 20)})
    with_manifest(path, lambda stored: stored["cuts"][0]["tensors"][0].update(source="gone"))
    with pytest.raises(stillgraph.StillgraphError, match="damaged: its cuts name 'gone'"):
        stillgraph.load(path)


def test_each_tier_is_a_plain_file_and_the_weights_are_stored_once(path):
    model = Heads().eval()
    stillgraph.export(model, with_rows(5), path, capacity={"mask": (2, 20)})
    small = path.with_name("model.tier1.onnx")
    judge.assert_static(small)
    assert [judge.File(small).outcome(model, with_rows(count)) for count in (2, 3)] == ["exact", "flagged"]
    weights = 4 * sum(x.numel() for x in model.parameters())
    assert sum(file.stat().st_size for file in path.parent.iterdir()) < 1.5 * weights


def test_the_size_of_the_input_picks_the_tier(path, runs):
    model, samples = Heads().eval(), [with_rows(3, length) for length in (9, 4, 5, 20)]
    serving.check(lambda: model, samples, path, dynamic_axes={"x": {1: "n"}}, capacity={"n": (4, 20)})
    loaded = stillgraph.load(path)
    runs.clear()
    for (x,) in samples[1:3]:
        loaded(x.numpy())
    assert runs == [("model.tier1.onnx", False), ("model.onnx", False)]


def test_tiers_of_turns(path):
    def halvings(x):
        while x.max() > 1:
            x = x / 2
        return x

    samples = [(torch.tensor([top]),) for top in (5.0, 0.0, 1000.0)]
    serving.check(lambda: halvings, samples, path, capacity={"turns": (3, 12)})
    small, large = (onnx.load(path.with_name(name)).graph.node for name in ("model.tier1.onnx", "model.onnx"))
    assert len(small) < len(large) / 2


def test_a_growing_state_moves_up(path):
    class Longer(nn.Module):
        seen = torch.zeros(0)

        def forward(self, x):
            self.seen = torch.cat([self.seen, x])
            return self.seen.cumsum(0)

    model = Longer()
    samples = [(torch.randn(1),) for _ in range(8)]
    serving.check(lambda: copy.deepcopy(model), samples, path, stateful=True, capacity={"state": (2, 4, 8)})


def test_a_later_export_removes_its_tiers_and_a_strangers_tier_is_not_used(path):
    stillgraph.export(Heads(), with_rows(5), path, capacity=(2, 8, 20))
    old = path.with_name("model.tier1.onnx").read_bytes()
    model = Heads().eval()
    stillgraph.export(model, with_rows(5), path, capacity=(2, 20))
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data", "model.tier1.onnx"]
    path.with_name("model.tier1.onnx").write_bytes(old)
    with pytest.warns(RuntimeWarning, match="from another export"):
        loaded = stillgraph.load(path)
    (x,) = with_rows(1)
    np.testing.assert_allclose(loaded(x.numpy())[0], model(x).detach(), atol=1e-5)
    stillgraph.export(model, with_rows(5), path)
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]  # that tier's weights are gone
    path.rename(path.with_name("model.tier1.onnx"))
    stillgraph.export(model, with_rows(5), path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.tier1.onnx"]


def test_in_int8(path):
    model, samples = Heads().eval(), [with_rows(count) for count in (2, 9, 20)]
    stillgraph.export(model, with_rows(5), path, samples=samples, capacity={"mask": (2, 20)}, precision="int8")
    assert stillgraph.verify(model, path, samples).passed
