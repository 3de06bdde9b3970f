import contextlib
import errno
import os
import signal
import subprocess
import sys

import onnx_ir
import pytest
import torch
import torchvision
from support.models import TinyDetector, images, is_captured
from torch import nn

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
