"""Gives exported files to accelerator toolchains through their own interfaces. None needs a GPU or a board.

python tests/conformance/toolchains.py qnn   # also qnn-unprepared, tensorrt-rtx, tract
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]

import numpy as np
import onnx
import onnxruntime as ort
import torch
import zoo
from conformance import judge
from torchvision.ops import batched_nms

import stillgraph

LITE, RCNN = "ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"


def post_process(boxes, scores, labels):
    passed = scores > 0.3
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    keep = batched_nms(boxes, scores, labels, 0.5)[:50]
    return boxes[keep], scores[keep], labels[keep]


def scene(seed, least, most, top_score=1.0, ties=False):
    """600 boxes around 12 objects. float16 holds the corners, and tells the scores apart."""
    g = torch.Generator().manual_seed(seed)
    corner, size = 300 * torch.rand(12, 2, generator=g), least + (most - least) * torch.rand(12, 2, generator=g)
    owner = torch.randint(12, (600,), generator=g)
    corner = corner[owner] + 0.3 * size[owner] * torch.rand(600, 2, generator=g)
    size = size[owner] * (0.8 + 0.4 * torch.rand(600, 2, generator=g))
    scores = (torch.randperm(600, generator=g) + 0.5) / 600 * top_score
    scores = (8 * scores).round() / 8 if ties else scores
    return (2 * torch.cat([corner, corner + size], 1)).round() / 2, scores, torch.randint(3, (600,), generator=g)


def subject(name, seed=0):
    if name != "post_process":
        return zoo.build(name), [([photo],) for photo in zoo.photos()[:2]]
    kinds = [(20, 100), (280, 400), (20, 100, 1.0, True), (20, 100, 0.31), (20, 100, 0.1)]
    return post_process, [scene(seed + index, *kind) for index, kind in enumerate(kinds)]


def on_qnn(path):
    """Qualcomm's HTP compiler and emulator, which compute in float16. No node may fall back to the CPU."""
    import onnxruntime_qnn as qnn

    if not any(device.ep_name == qnn.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    options.add_provider_for_devices(
        devices, {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": "75", "soc_model": "57"}
    )
    session = ort.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def on_tract(path):
    import tract

    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda feed: [value.to_numpy() for value in model.run(list(feed.values()))]


def on_tensorrt(path):
    """TensorRT for RTX parses and builds an engine. Running one takes a GPU."""
    import tensorrt_rtx as trt

    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        raise RuntimeError(str(parser.get_error(0)))
    if builder.build_serialized_network(network, builder.create_builder_config()) is None:
        raise RuntimeError("no engine")


# name: the target to export for, the toolchain, the subjects, and whether a false `exact` passes
RUNS = {
    "qnn": ("qnn", on_qnn, ["post_process"], False),
    "qnn-unprepared": (None, on_qnn, ["post_process"], True),
    "tensorrt-rtx": ("tensorrt-rtx", on_tensorrt, ["post_process", LITE, RCNN, "maskrcnn_resnet50_fpn"], False),
    "tract": ("tract", on_tract, ["post_process", LITE, RCNN], False),
}


def fault(model, samples, path, toolchain, may_flag):
    run = toolchain(path)
    if run is None:
        return None
    file = onnx.load(path)
    manifest = json.loads({p.key: p.value for p in file.metadata_props}["stillgraph"])
    problems = []
    for index, args in enumerate(samples):
        feed = {
            value.name: array.astype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
            for value, array in zip(file.graph.input, judge.tensors(args), strict=True)
        }
        raw = dict(zip((value.name for value in file.graph.output), run(feed), strict=True))
        if not raw[manifest["exact"]].item():
            problems += [] if may_flag else [f"sample {index}: exact is false"]
            continue
        with torch.no_grad():
            want = judge.tensors(model(*args))
        got = [raw[output["name"]][: int(raw[output["counts"][0]].item())] for output in manifest["outputs"]]
        got = [np.asarray(g, w.dtype) for w, g in zip(want, got, strict=True)]
        if problem := judge.difference(want, got, 0.03):
            problems.append(f"sample {index}: exact is true, yet {problem}")
    return "; ".join(problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    target, toolchain, names, may_flag = RUNS[args.run]
    failed = 0
    for name in names:
        model, samples = subject(name, args.seed)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                stillgraph.export(model, samples[0], f"{scratch}/m.onnx", target=target)
                problem = fault(model, samples, f"{scratch}/m.onnx", toolchain, may_flag)
            except Exception as error:
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(f"{name:40} {problem or 'ok'}", flush=True)
        failed += bool(problem)
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
