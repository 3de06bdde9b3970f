"""Our export of each detector beside torch's `dynamo=False` export, eager, and the network alone."""

import copy
import functools
import statistics
from pathlib import Path
from typing import Any

import common
import onnx
import onnxsim
import torch
import zoo
from torchvision.models.detection import KeypointRCNN, MaskRCNN

import stillgraph
from stillgraph._onnx.files import read_model, static_faults

BASE, FROM_FILE = "dynamo=False", "from the file"
CLOSE = (BASE, "ours", FROM_FILE)  # within a few percent of each other on some models, so they get most of the turns


class Network(torch.nn.Module):
    """A detector without its post-processing. For R-CNN, that is the backbone and the proposal head."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, getattr(detector, "rpn", detector).head

    def forward(self, batch: torch.Tensor) -> Any:
        return self.head(list(self.backbone(batch).values()))


def _on_device(model: Any, provider: str) -> tuple[Any, list[tuple[list[torch.Tensor]]]]:
    """The model and the photos. Beside a GPU provider they live on the GPU, if torch has one."""
    device = "cuda" if provider != "cpu" and torch.cuda.is_available() else "cpu"
    return copy.deepcopy(model).to(device), [([photo.to(device)],) for photo in zoo.photos()]


def _export(model: Any, provider: str, path: Path, **options: Any) -> None:
    """For the provider, and verified on it."""
    moved, (example, *_) = _on_device(model, provider)
    stillgraph.export(
        moved, example, path, providers=provider, target=None if provider == "cpu" else provider, **options
    )


def _files(
    model: Any, photo: torch.Tensor, batch: torch.Tensor, provider: str, folder: Path
) -> tuple[dict[str, Path], dict[str, float]]:
    files = {
        name: folder / f"{place}.onnx" for place, name in enumerate(("ours", BASE, "simplified", "network", FROM_FILE))
    }
    exports = {
        "ours": lambda: _export(model, provider, files["ours"]),
        BASE: lambda: common.export_with_torch(model, ([photo],), files[BASE], dynamo=False),
        "simplified": lambda: onnx.save(onnxsim.simplify(onnx.load(files[BASE]))[0], files["simplified"]),
        "network": lambda: common.export_with_torch(Network(model).eval(), (batch,), files["network"], dynamo=True),
    }
    if isinstance(model, (MaskRCNN, KeypointRCNN)):
        del files[FROM_FILE]  # their traced loops over the detections take minutes
    else:
        exports[FROM_FILE] = lambda: stillgraph.export(files[BASE], (photo,), files[FROM_FILE])
    seconds = {}
    for name, export in exports.items():
        try:
            seconds[name] = common.timed(export)[1]
        except Exception:
            if name != "simplified":
                raise
            del files[name]
    return files, seconds


def measure(name: str, provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    model, photo = zoo.build(name), zoo.photos()[0]
    batch = model.transform([photo])[0].tensors
    files, export_seconds = _files(model, photo, batch, provider, folder)
    moved, (example, *_) = _on_device(model, provider)
    # Its results are fetched, as a file's are. That also waits for the GPU.
    runs, found = {"eager": torch.no_grad()(lambda: [{k: x.cpu() for k, x in moved(*example)[0].items()}])}, {}
    for kind, path in files.items():
        arrays = [(batch if kind == "network" else photo).numpy()]
        try:
            run, load_seconds = common.timed(lambda: common.runner(path, provider, arrays))  # noqa: B023
            run()
        except Exception as error:  # onnx-simplifier reports success on some files that do not run
            if kind != "simplified":
                raise
            found[kind] = {"error": str(error)[:200]}
            continue
        runs[kind] = run
        found[kind] = {
            "nodes": len(onnx.load(path).graph.node),
            "dynamic_nodes": len(static_faults(read_model(path))),
            "file_mb": path.stat().st_size / 2**20,
            "peak_mb": common.in_new_process(common.run_once, path, provider, arrays)[1],
            "export_s": export_seconds[kind],
            "load_s": load_seconds,
        }
    others = {kind: run for kind, run in runs.items() if kind not in CLOSE[1:]}
    for group, share in ((others, 0.25), ({kind: runs[kind] for kind in CLOSE if kind in runs}, 1)):
        times = common.interleaved(group, share * seconds)
        for kind, measured in times.items():
            found.setdefault(kind, {}).update(ms=statistics.median(measured), ratio=common.ratio(measured, times[BASE]))
    found["eager"]["detections"] = len(runs["eager"]()[0]["scores"])
    return found


def measure_slots(name: str, provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    """A static graph runs every slot, so it compares worse the fewer objects there are."""
    model, photo, found = zoo.build(name), zoo.photos()[0], {}
    detect = torch.no_grad()(lambda: model([photo])[0]["scores"])
    scores = detect()
    for threshold in (float(scores[4:6].mean()), float(scores[19:21].mean())):
        model.roi_heads.score_thresh = threshold
        files = {kind: folder / f"slots{place}.onnx" for place, kind in enumerate((BASE, "100 slots", "tiers"))}
        _export(model, provider, files["100 slots"], verify=False)
        _export(model, provider, files["tiers"], capacity={"nms2_kept": (10, 100)}, verify=False)
        common.export_with_torch(model, ([photo],), files[BASE], dynamo=False)
        runs = {kind: common.runner(path, provider, [photo.numpy()]) for kind, path in files.items() if kind != "tiers"}
        runs["tiers"] = functools.partial(stillgraph.load(files["tiers"], provider=provider), photo.numpy())
        times = common.interleaved(runs, seconds / 4)
        found[f"{len(detect())} detections"] = {
            kind: common.ratio(times[kind], times[BASE]) for kind in files if kind != BASE
        }
    return found
