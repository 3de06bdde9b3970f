import sys
import threading
import types

import numpy as np
import pytest
import torch
from support import judge

import stillgraph
from stillgraph.exporters.from_torch.hooks import registry

LIBRARY = """
import numpy as np, torch

def median(x, axis=0):
    return torch.from_numpy(np.sort(x.numpy(), axis)[len(x) // 2])

def closing_over(offset):
    def shifted(x):
        return torch.from_numpy(x.numpy() + offset)
    return shifted

shifted = closing_over(2)

class Base:
    def scale(self, x):
        return torch.from_numpy(x.numpy() * self.factor)
    @staticmethod
    def negate(x):
        return torch.from_numpy(-x.numpy())

class Head(Base):
    factor = 3
"""
SAMPLES = [(torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)),) for seed in range(2)]


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("their_library")
    exec(LIBRARY, vars(module))
    monkeypatch.setitem(sys.modules, "their_library", module)
    return module


def test_a_hook_reaches_an_alias_and_is_listed(library, path):
    alias, code = library.median, library.median.__code__
    stillgraph.hook("their_library.median")(lambda original, x, axis=0: x.sort(axis).values[len(x) // 2])
    assert judge.check(lambda x: alias(x), SAMPLES, path).hooks == ["their_library.median"]
    assert library.median is alias and alias.__code__ is code and not vars(alias)


def test_methods_closures_and_builtins(library, path):
    stillgraph.hook("their_library.Head.scale")(lambda original, head, x: x * head.factor)
    stillgraph.hook("their_library.Base.negate")(lambda original, x: -x)
    stillgraph.hook("their_library.shifted")(lambda original, x: x + 2)
    stillgraph.hook("numpy.tanh")(lambda original, x: x.tanh())
    head, tanh = library.Head(), np.tanh
    result = judge.check(lambda x: np.tanh(library.shifted(head.negate(head.scale(x)))), SAMPLES, path)
    assert len(result.hooks) == 4
    assert np.tanh is tanh and "scale" not in vars(library.Head)


def test_a_hook_can_call_the_original_and_wrap_ours(path):
    from torchvision.ops import nms

    stillgraph.hook("torchvision.ops.boxes.nms")(lambda original, boxes, scores, t: original(boxes, scores * 2, t))
    result = judge.check(lambda x: nms(torch.cat([x[:, :2], x[:, :2] + 2], 1), x[:, 2], 0.3), SAMPLES, path)
    assert set(result.hooks) == {"torchvision.ops.boxes.nms", "torchvision.ops.nms"}


def test_a_hook_that_changes_the_numbers_fails_by_name(library, path):
    @stillgraph.hook("their_library.median")
    def mean_instead(original, x):
        return x.mean(0)

    with pytest.raises(stillgraph.VerificationError, match=r"in a hook: .*mean_instead .*their_library.median"):
        stillgraph.export(library.median, SAMPLES[0], path)
    assert not path.exists()


@pytest.mark.parametrize("target", ["their_library.absent", "no_such_package.f", "their_library.Head.factor"])
def test_a_missing_target_is_an_error(library, target, path):
    stillgraph.hook(target)(lambda original: None)
    with pytest.raises(stillgraph.StillgraphError, match=f"has no target {target}"):
        stillgraph.export(torch.sin, SAMPLES[0], path)


def test_hooks_of_installed_packages_are_loaded(library, tmp_path, monkeypatch, path):
    (tmp_path / "their_hooks.py").write_text(
        "import stillgraph\nstillgraph.hook('their_library.shifted')(lambda f, x: x + 2)"
    )
    (info := tmp_path / "their_hooks-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their-hooks\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stillgraph.hooks]\ntheirs = their_hooks\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_packaged.cache_clear()
    assert judge.check(library.shifted, SAMPLES, path).hooks == ["their_library.shifted"]


def test_another_threads_eager_model_is_not_disturbed(library, path):
    seen = []

    def eager():
        rows = SAMPLES[0][0]
        seen.append((library.shifted(rows) - rows).mean().round().item())

    @stillgraph.hook("their_library.shifted")
    def while_another_thread_runs(original, x):
        thread = threading.Thread(target=eager)
        thread.start()
        thread.join()
        return x + 2

    judge.check(library.shifted, SAMPLES, path)
    assert seen == [2]


def test_nested_and_repeated_exports(library, tmp_path):
    stillgraph.hook("their_library.Base.negate")(lambda original, x: -x)

    @stillgraph.hook("their_library.shifted")
    def exporting_too(original, x):
        inner = stillgraph.export(library.Base.negate, SAMPLES[0], tmp_path / "inner.onnx")
        assert inner.hooks == ["their_library.Base.negate"] and inner.report.passed
        return x + 2

    for name in ("first.onnx", "second.onnx"):
        assert judge.check(library.shifted, SAMPLES, tmp_path / name).hooks == ["their_library.shifted"]
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
