import errno
import fcntl
import itertools
import multiprocessing
import os
import signal
import threading
import warnings

import numpy as np
import onnxruntime
import pytest
import torch

import stillgraph
from stillgraph._base.staging import staging
from stillgraph.exporters.to_onnx import saving

X = torch.ones(1, 64)
SPLIT, TIERS = {"external_data": True}, {"capacity": (8, 64)}
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def model_of(seed):
    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))

    def model(x):
        y = x @ weights
        return y[y > 0] * seed  # so the graph and the weights both tell whose they are

    return model


def export(seed, path, options):
    stillgraph.export(model_of(seed), (X,), path, verify=False, simplify=False, **options)


def whose(path):
    """As onnxruntime alone sees it, which checks no checksum."""
    padded, count, *_ = onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})
    wanted = {seed: model_of(seed)(X).numpy() for seed in (1, 2, 3)}
    (seed,) = (s for s, y in wanted.items() if len(y) == count[0] and np.allclose(y, padded[: len(y)], atol=1e-4))
    return seed


@pytest.mark.parametrize(("first", "second"), [(SPLIT, SPLIT), (TIERS, TIERS), (TIERS, SPLIT), (SPLIT, {})])
def test_the_later_export_waits_for_the_earlier_ones_renames(first, second, path, tmp_path_factory, monkeypatch):
    link = tmp_path_factory.mktemp("elsewhere") / "link.onnx"
    link.symlink_to(path)
    export(3, path, first)
    is_ready, may_publish, has_asked, done = (FORK.Event() for _ in range(4))
    publish_all, replace, flock = saving.Staged.publish, os.replace, fcntl.flock

    def later():
        def held_back(self):
            is_ready.set()
            may_publish.wait()
            fcntl.flock = lambda *args: (has_asked.set(), flock(*args))
            publish_all(self)

        saving.Staged.publish = held_back
        export(2, link, second)
        has_asked.set()
        done.set()

    def interleaved(source, target):
        if target == path and not may_publish.is_set():
            may_publish.set()
            assert has_asked.wait(60) and not done.wait(0.2)
        replace(source, target)

    (other := FORK.Process(target=later, daemon=True)).start()
    assert is_ready.wait(60)
    monkeypatch.setattr(os, "replace", interleaved)
    export(1, path, first)
    other.join(60)
    assert (other.exitcode, whose(path)) == (0, 2)
    with warnings.catch_warnings(action="error"):
        stillgraph.load(path)
    assert len(os.listdir(path.parent)) == (3 if second is TIERS else 2 if second else 1)


def test_threads(path):
    threads = [threading.Thread(target=export, args=(seed, path, TIERS)) for seed in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert whose(path) and len(os.listdir(path.parent)) == 3


@pytest.mark.parametrize("step", range(5))
def test_the_next_export_clears_what_a_kill_left(step, path):
    def killed():
        replace, steps = os.replace, itertools.count()
        os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else replace(*args)
        export(2, path, TIERS)

    export(1, path, TIERS)
    (other := FORK.Process(target=killed)).start()
    other.join(60)
    assert (other.exitcode, whose(path)) == (-signal.SIGKILL, 1 if step < 2 else 2)
    export(3, path, SPLIT)
    assert whose(path) == 3 and sorted(os.listdir(path.parent)) == ["model.onnx", "model.onnx.data"]


def test_what_is_not_abandoned_stays(path):
    (users := path.with_name("model.onnx.20240101.data")).write_text("a backup")
    with staging(path) as folder:
        export(1, path, SPLIT)
        assert folder.is_dir() and users.exists()


def test_a_file_system_without_locks(path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with staging(path) as folder:
        export(1, path, {})
        assert folder.is_dir()
    assert os.listdir(path.parent) == [path.name]
