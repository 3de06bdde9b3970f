import onnxruntime
import pytest
import torch
import zoo
from support import judge
from support.models import TinyDetector, images

import stillgraph
from stillgraph import _providers


@pytest.mark.parametrize("provider", ["cuda", "tensorrt", "webgpu", "gpu"])
def test_a_missing_provider_is_an_error(provider, path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(_providers, "_webgpu_devices", list)
    with pytest.raises(stillgraph.StillgraphError, match=rf"{provider} is not available.*stillgraph\["):
        stillgraph.export(torch.sin, (torch.ones(2),), path, providers=[provider])


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_provider_that_does_not_start_is_no_run_on_the_cpu(provider, path, monkeypatch):
    stillgraph.export(torch.sin, (torch.ones(2),), path)
    asked, session = [], onnxruntime.InferenceSession

    def falling_back(source, options, providers, **settings):
        asked.extend(providers)
        return session(source, options, ["CPUExecutionProvider"])

    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(_providers._NAMES.values()))
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    with pytest.raises(stillgraph.StillgraphError, match="did not start"):
        stillgraph.load(path, provider=provider)
    assert ("CUDAExecutionProvider", {"use_tf32": "0"}) in asked


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_detectors_on_the_gpu(name, path):
    provider, samples = _providers.resolve("gpu"), [([photo],) for photo in zoo.photos()]
    report = stillgraph.export(
        zoo.build(name), samples[0], path, samples=samples[1:], providers="gpu", target=provider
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
    report = stillgraph.testing.assert_equivalent(TinyDetector(), path, images(), providers=["gpu"])
    assert "nodes on the device" in str(report)
    assert stillgraph.verify(TinyDetector(overlap=0.2), path, images(), providers=["gpu"]).verdict == "fail"


@pytest.mark.gpu
def test_a_model_on_torchs_best_device(path):
    """That is the CPU where torch has no GPU, as with a software Vulkan driver."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, (x, keep) = torch.nn.Linear(4, 2).to(device), judge.filtered_samples()[0]
    result = stillgraph.export(lambda x, keep: model(x[keep]), (x.to(device), keep.to(device)), path, providers="gpu")
    assert result.report.passed and model.weight.device.type == device
