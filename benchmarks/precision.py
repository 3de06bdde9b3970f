"""Our float16 and int8 files beside our float32 file, and beside what onnxruntime's tools make of that."""

import logging
import statistics
from pathlib import Path
from typing import Any

import common
import onnx
import torch
import zoo

import stillgraph
from stillgraph._runtime.providers import Session
from stillgraph._sources.kinds import source_for
from stillgraph._sources.trees import Call
from stillgraph._verification.compare import agreement
from stillgraph._verification.compare.measures import pooled
from stillgraph._verification.references.eager import eager_case

MODELS = ("ssd300_vgg16", "retinanet_resnet50_fpn", "fasterrcnn_resnet50_fpn", "detr")
BASE = "float32"


class Detr(torch.nn.Module):
    """With trained weights, so that its agreement means something."""

    def __init__(self) -> None:
        from transformers import DetrForObjectDetection, DetrImageProcessor

        super().__init__()
        self.net, self.processor = (
            DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
            DetrImageProcessor(),
        )

    def forward(self, photos: list[torch.Tensor]) -> Any:
        mean, spread = (torch.tensor(x)[:, None, None] for x in (self.processor.image_mean, self.processor.image_std))
        raw = self.net((torch.stack(photos) - mean) / spread)
        return self.processor.post_process_object_detection(raw, 0.5, [(zoo.SIDE, zoo.SIDE)])


def _quantised_by_onnxruntime(source: Path, target: Path, photos: list[torch.Tensor]) -> None:
    from onnxruntime import quantization

    (name,) = Session(source).inputs
    feeds = iter([{name: photo.numpy()} for photo in photos])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})
    logging.disable(logging.WARNING)  # a line for each tensor
    try:
        quantization.quantize_static(source, target, reader())
    finally:
        logging.disable(logging.NOTSET)


def _halved_by_onnxruntime(source: Path, target: Path, photos: list[torch.Tensor]) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _agreement(session: Session, cases: list[Any]) -> float:
    assert session.manifest
    found = []
    for case in cases:
        raw = session.run(dict(zip(session.inputs, case.inputs, strict=True)))
        found += agreement.measures(case, session.manifest.trim(raw), session.manifest)
    return min(measure.value for measure in pooled(found))


def measure(name: str, provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    """Calibrated on the four photos, and judged on those and on their mirror images. No layer is kept in float32."""
    model, photos = Detr().eval() if name == "detr" else zoo.build(name), zoo.photos()
    example, *samples = [([photo],) for photo in photos]
    files = {kind: folder / f"{kind}.onnx" for kind in (BASE, "float16", "int8")}
    for kind, path in files.items():
        stillgraph.export(model, example, path, samples=samples, precision=kind, verify=False)
    cases = [eager_case(source_for(model), "", Call.of(([x],))) for photo in photos for x in (photo, photo.flip(2))]
    found, runs = {}, {}
    converters = {"onnxruntime's float16": _halved_by_onnxruntime, "onnxruntime's int8": _quantised_by_onnxruntime}
    for kind, path in (files | {kind: folder / f"{place}.onnx" for place, kind in enumerate(converters)}).items():
        try:
            if kind in converters:
                converters[kind](files[BASE], path, photos)
            found[kind] = {
                "size": path.stat().st_size / files[BASE].stat().st_size,
                "agreement": _agreement(Session(path, provider), cases),
            }
            runs[kind] = common.runner(path, provider, [photos[0].numpy()])
        except Exception as error:
            if kind not in converters:
                raise
            found[kind] = {"error": str(error)[:200]}
    times = common.interleaved(runs, seconds / 2)
    for kind, measured in times.items():
        found[kind] |= {"ms": statistics.median(measured), "ratio": common.ratio(measured, times[BASE])}
    return found
