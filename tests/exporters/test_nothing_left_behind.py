import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import types

import onnx_ir
import pytest
import torch
import torchvision
from support.models import TinyDetector, images, is_captured
from torch import nn
from torch.utils import _pytree as pytree

import stillgraph
from stillgraph.exporters.from_torch.hooks import patching, registry


class Stateful(TinyDetector):
    def __init__(self, error=None):
        super().__init__()
        self.norm, self.error, self.log = nn.BatchNorm2d(3), error, []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, image):
        self.calls += 1
        self.last = found = super().forward(self.norm(image))
        self.log.append(len(found["boxes"]))
        if self.error and is_captured(image):
            raise self.error
        return found


def process_state():
    targets = [getattr(*patching.resolve(hook)) for hook in registry.registered()]
    codes = [getattr(f, "__code__", f) for f in (*targets, Stateful.forward, torchvision.ops.batched_nms)]
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    keys = str(torch._C._dispatch_tls_local_exclude_set())
    return targets, list(map(id, codes)), modes, keys, torch.is_grad_enabled(), sys.getrecursionlimit()


@pytest.mark.parametrize(
    ("error", "raised"),
    [(None, None), (ValueError("no"), stillgraph.StillgraphError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_patches_model_and_path_are_as_before(error, raised, path):
    model, sample = Stateful(error), images(1)[0]
    before, attributes, log = process_state(), set(vars(model)), model.log
    path.write_bytes(b"earlier")
    with pytest.raises(raised) if raised else contextlib.nullcontext():
        stillgraph.export(model, sample, path)
    assert process_state() == before
    assert (set(vars(model)), model.log, model.calls.item(), model.norm.training) == (attributes, [], 0, True)
    assert model.log is log
    torch.testing.assert_close(model(*sample), Stateful()(*sample), rtol=0, atol=0)
    assert os.listdir(path.parent) == [path.name]
    assert (path.read_bytes() == b"earlier") == bool(raised)


def test_a_kill_leaves_the_earlier_file(path):
    path.write_bytes(b"earlier")
    script = f"""
import os, signal, torch, stillgraph
from stillgraph.exporters import graphs
graphs._verify = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
stillgraph.export(torch.sin, (torch.ones(2),), {str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"earlier"


def test_a_full_disk(path, monkeypatch):
    def save_half(model, where, **options):
        where.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"earlier")
    monkeypatch.setattr(onnx_ir, "save", save_half)
    with pytest.raises(stillgraph.StillgraphError, match=r"Cannot write .*No space left"):
        stillgraph.export(torch.sin, (torch.ones(2),), path)
    assert path.read_bytes() == b"earlier" and os.listdir(path.parent) == [path.name]


def test_a_read_only_folder_is_told_before_any_work(path, monkeypatch):
    def refuse(*args, **kwargs):  # root may write anywhere, so permissions alone would test nothing
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(stillgraph.StillgraphError, match=r"Cannot write .*Read-only"):
        stillgraph.export(lambda x: pytest.fail("the model ran"), (torch.ones(2),), path)
    assert path.read_bytes() == b"earlier"


def test_external_data_is_replaced_with_its_file(path):
    x = torch.ones(1, 64)
    for _ in range(3):
        model = nn.Linear(64, 64)
        stillgraph.export(model, (x,), path, external_data=True)
        assert len(os.listdir(path.parent)) == 2
        assert stillgraph.verify(model, path, [(x,)])
    with pytest.raises(stillgraph.StillgraphError):
        stillgraph.export(lambda x: model(x) + is_captured(x), (x,), path, external_data=True)
    assert stillgraph.verify(model, path, [(x,)])


def test_no_environment_variable_stays_set(path):
    script = f"""
import os, torch, onnx
before = dict(os.environ)
import stillgraph
stillgraph.export(torch.sin, (torch.ones(2),), {str(path)!r})
stillgraph.load({str(path)!r})
print(sorted(name for name in os.environ.keys() - before if not name.startswith("TORCHINDUCTOR_")))  # torch sets those
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[]\n"


def branching(x):
    return x * 2 if x[0].item() > 0 else x


@contextlib.contextmanager
def ctrl_c_at(step, number):
    """At the start of that `__enter__` or `__exit__` of the capture's."""
    seen = itertools.count(1)

    def trace(frame, event, arg):
        if frame.f_code.co_name == step and "from_torch" in frame.f_back.f_code.co_filename and next(seen) == number:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("step", ["__enter__", "__exit__"])
def test_ctrl_c_while_a_block_is_entered_or_left(step, path):
    before = process_state(), sys.getprofile(), torch._C._is_torch_function_enabled()
    for number in range(1, 25):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(step, number):
            stillgraph.export(branching, (torch.ones(3),), path)
        assert (process_state(), sys.getprofile(), torch._C._is_torch_function_enabled()) == before
    assert os.listdir(path.parent) == []


def test_what_another_thread_writes_stays(path):
    settings, stats = {"threshold": 0.0, "served": 0}, types.SimpleNamespace(gain=2, served=0, names=[])
    served, stop = [], threading.Event()

    def serve():
        while not stop.wait(0.001):
            settings["served"] += 1
            stats.served += 1
            stats.names.append("frame")
            served.append(1)

    def model(x):
        for place in range(4):
            x = x * stats.gain if x[place] > settings["threshold"] else x
        return x

    (thread := threading.Thread(target=serve)).start()
    try:
        result = stillgraph.export(model, (torch.randn(4),), path)
    finally:
        stop.set()
        thread.join()
    assert settings["served"] == stats.served == len(stats.names) == len(served) > 0 and not result.state


LOG = []


def test_a_log_keeps_no_stand_ins(path):
    def model(x):
        LOG.append(x.mean().item())
        LOG.append({"rows": [x[x > 0]]})
        return x * 2

    stillgraph.export(model, (torch.randn(4),), path)
    assert {type(leaf) for leaf in pytree.tree_leaves(LOG)} == {float, torch.Tensor}


def test_torchs_profiler_is_named(path):
    with torch.profiler.profile(with_stack=True), pytest.raises(stillgraph.StillgraphError, match="with_stack"):
        stillgraph.export(branching, (torch.ones(3),), path)
