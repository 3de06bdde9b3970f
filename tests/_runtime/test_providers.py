import os

import onnxruntime
import pytest
import torch
import zoo
from support.models import TinyDetector, images

import stillgraph
from stillgraph._runtime import providers
from stillgraph._runtime.providers import _NAMES, resolve

GPU = os.environ.get("STILLGRAPH_TEST_PROVIDER", "gpu")


@pytest.mark.parametrize("provider", ["cuda", "tensorrt", "webgpu", "gpu"])
def test_a_missing_provider_is_an_error(provider, path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(providers, "_webgpu_devices", list)
    monkeypatch.setattr(providers.metadata, "distributions", lambda name: [])
    with pytest.raises(stillgraph.StillgraphError, match=rf"{provider} is not available.*stillgraph\["):
        stillgraph.export(torch.sin, (torch.ones(2),), path, providers=[provider])


@pytest.mark.parametrize("provider", ["cuda", "tensorrt", "gpu"])
def test_a_gpu_build_under_the_cpu_build_is_named(provider, tmp_path, monkeypatch):
    (installed := tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(providers, "_webgpu_devices", list)
    with pytest.raises(stillgraph.StillgraphError, match=r"overwritten.*Run `pip install --force-reinstall"):
        resolve(provider)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_provider_that_does_not_start_is_no_run_on_the_cpu(provider, path, monkeypatch):
    stillgraph.export(torch.sin, (torch.ones(2),), path)
    asked, session = [], onnxruntime.InferenceSession

    def falling_back(source, options, providers, **settings):
        asked.extend(providers)
        assert os.environ.get("NVIDIA_TF32_OVERRIDE") == ("0" if provider == "tensorrt" else None)
        return session(source, options, ["CPUExecutionProvider"])

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(_NAMES.values()))
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    with pytest.raises(stillgraph.StillgraphError, match="did not start"):
        stillgraph.load(path, provider=provider)
    assert ("CUDAExecutionProvider", {"use_tf32": "0"}) in asked
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_detectors_on_the_gpu(name, path):
    provider, samples = resolve(GPU), [([photo],) for photo in zoo.photos()]
    report = stillgraph.export(
        zoo.build(name), samples[0], path, samples=samples[1:], providers=GPU, target=provider
    ).report
    placement = report.providers[provider]
    print(
        f"\n{name} on {provider}: {placement.share:.1%} of the nodes on the device; on the CPU: {placement.fallen_back}"
    )
    assert report.passed and placement.share > 0.8
    assert not {"Slice", "GatherElements", "Gemm", "MatMul"} & set(placement.fallen_back)  # NMS stays on the device


@pytest.mark.gpu
def test_empty_crowded_and_wrong_on_the_gpu(path):
    stillgraph.export(TinyDetector(), images()[0], path)
    report = stillgraph.testing.assert_equivalent(TinyDetector(), path, images(), providers=[GPU])
    assert "nodes on the device" in str(report)
    assert stillgraph.verify(TinyDetector(overlap=0.2), path, images(), providers=[GPU]).verdict == "fail"
