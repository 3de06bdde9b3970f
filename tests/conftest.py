import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["STILLGRAPH_VERIFY_PASSES"] = "1"
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true")

import pytest
import torch

from stillgraph.exporters.from_torch.hooks import registry

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("support.judge", "support.serving")


def pytest_collectstart():
    """So that the weights which a test module makes as it is imported are the same in each run."""
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Each test has its own hooks, and the same random numbers."""
    registry.registered()
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    monkeypatch.delenv("STILLGRAPH_DEBUG", raising=False)
    torch.manual_seed(0)
