"""`ultralytics:FILE`: a model with its own letterbox, and the post-processing that `predict` gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision  # noqa: F401  once it is imported, Ultralytics takes its NMS
from PIL import Image

from stillgraph._base.errors import UsageError
from stillgraph._sources.named.model import NamedModel

# Its import replaces Pillow's `open` with one that installs a package when a photo is damaged.
with mock.patch.object(Image, "open", Image.open):
    import ultralytics
    from ultralytics.data import augment
    from ultralytics.utils import ASSETS, nms, ops

_FOUND_SHARE = 0.01  # of an untrained model's anchors
_UNTRAINED = "has no trained weights. It gets seeded ones with which it finds boxes, so that the check has some."


def load(
    name: str,
    pretrained: bool,
    conf: float = 0.25,
    iou: float = 0.7,
    max_det: int = 300,
    trust_remote_code: bool = False,
) -> NamedModel:
    if (suffix := Path(name).suffix.lower()) not in (".pt", ".yaml", ".yml"):
        raise UsageError(f"ultralytics:FILE takes a .pt or a .yaml file, as in ultralytics:yolo11n.pt; got {name!r}.")
    with (
        mock.patch("ultralytics.utils.checks.AUTOINSTALL", False),
        mock.patch("ultralytics.nn.tasks.SAFE_LOAD", not trust_remote_code),  # a .pt file is a pickle
    ):
        yolo: Any = (ultralytics.RTDETR if "rtdetr" in Path(name).stem else ultralytics.YOLO)(name)
    network, task = yolo.model.float().eval(), "rtdetr" if isinstance(yolo, ultralytics.RTDETR) else yolo.task
    if task not in ("detect", "segment", "pose", "obb", "classify", "rtdetr"):
        raise UsageError(f"The task of {name} is {task}. Write a factory for it, and pass that as file.py:factory.")
    trained_on = yolo.overrides.get("imgsz") or (224 if task == "classify" else 640)
    usual = tuple(trained_on) if isinstance(trained_on, (list, tuple)) else (trained_on, trained_on)

    def prepare(photo: Image.Image, size: tuple[int, int] | None) -> list[torch.Tensor]:
        if task == "classify":
            return [augment.classify_transforms(size or usual)(photo)[None]]
        fitted = augment.LetterBox(size or usual, scale_fill=task == "rtdetr")(image=np.asarray(photo))
        return [torch.tensor(fitted).permute(2, 0, 1)[None].contiguous() / 255]

    is_untrained = suffix != ".pt" and pretrained
    if is_untrained:
        _seed(network, prepare(Image.open(ASSETS / "bus.jpg"), None)[0], conf)
    model = _Predictor(network, task, conf, iou, max_det).eval()
    note = f"{name} {_UNTRAINED}" if is_untrained else None
    return NamedModel(model, "photos", prepare, ["images"], network, classes=list(yolo.names.values()), note=note)


class _Predictor(torch.nn.Module):
    """Boxes are in the pixels of the letterboxed image."""

    def __init__(self, network: Any, task: str, conf: float, iou: float, max_det: int) -> None:
        super().__init__()
        self.network, self.task, self.conf, self.iou, self.max_det = network, task, conf, iou, max_det

    def forward(self, images: torch.Tensor) -> Any:
        outputs = self.network(images)
        first = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
        if self.task == "classify":
            return {"probabilities": first}
        if self.task == "rtdetr":
            sides = images.new_tensor(images.shape[:1:-1]).repeat(2)
            first = torch.cat([ops.xywh2xyxy(first[..., :4]) * sides, first[..., 4:]], -1)
        options = {"nc": len(self.network.names), "max_det": self.max_det, "rotated": self.task == "obb"}
        is_end2end = getattr(self.network, "end2end", False)
        found = nms.non_max_suppression(first, self.conf, self.iou, end2end=is_end2end, **options)
        prototypes = first[1] if self.task == "segment" else None
        return [self._named(rows, prototypes, item, images.shape[2:]) for item, rows in enumerate(found)]

    def _named(self, rows: torch.Tensor, prototypes: Any, item: int, size: torch.Size) -> dict[str, torch.Tensor]:
        named = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}
        if self.task == "obb":
            return {"xywhr": torch.cat([named.pop("boxes"), rows[:, -1:]], 1), **named}
        if self.task == "pose":
            named["keypoints"] = rows[:, 6:].unflatten(1, self.network.model[-1].kpt_shape)
        if self.task == "segment":
            named["masks"] = ops.process_mask(prototypes[item], rows[:, 6:], rows[:, :4], size)
        return named


def _seed(network: Any, picture: torch.Tensor, conf: float) -> None:
    """As it is built, a signal dies out in its layers, and no score comes near the threshold."""
    head = network.model[-1]
    branches = [branch for name in ("cv3", "one2one_cv3") for branch in getattr(head, name, None) or ()]
    scoring = {branch[-1] for branch in branches} | {*getattr(head, "dec_score_head", ())}

    def rescale(layer: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        axis = 1 if isinstance(layer, torch.nn.Conv2d) else -1
        signal = output if layer.bias is None else (output.movedim(axis, -1) - layer.bias).movedim(-1, axis)
        layer.weight /= (spread := signal.std() / (1 if layer in scoring else 0.2))
        if layer in scoring:
            layer.bias.fill_(torch.tensor(conf).logit(1e-4) - (signal / spread).amax(axis).quantile(1 - _FOUND_SHARE))
        return output - signal + signal / spread

    layers = [x for x in network.modules() if (isinstance(x, torch.nn.Conv2d) and x.out_channels > 1) or x in scoring]
    handles = [layer.register_forward_hook(rescale) for layer in layers]
    with torch.no_grad():
        network(picture)
    for handle in handles:
        handle.remove()
