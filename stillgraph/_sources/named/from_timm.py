"""`timm:NAME`: a classifier, and the transform that it was evaluated with."""

from __future__ import annotations

import difflib
from typing import Any

import timm
import torch
from PIL.Image import Image
from timm import data

from stillgraph._base.errors import UsageError
from stillgraph._sources.named.model import NamedModel


def load(name: str, pretrained: bool, **arguments: Any) -> NamedModel:
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), 3, 0.4)
        raise UsageError(f"timm has no model {name!r}." + (f" Close names: {', '.join(close)}." if close else ""))
    network = timm.create_model(name, **{"pretrained": pretrained, **arguments}).eval()
    config = data.resolve_model_data_config(network)

    def prepare(photo: Image, size: tuple[int, int] | None) -> list[torch.Tensor]:
        sized = config | {"input_size": (3, *size)} if size else config
        return [data.create_transform(**sized)(photo)[None]]

    return NamedModel(_Classifier(network), "photos", prepare, ["image"], network, classes=_classes(network))


class _Classifier(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.output = network, "logits" if getattr(network, "num_classes", 0) else "features"

    def forward(self, image: torch.Tensor) -> dict[str, Any]:
        return {self.output: self.network(image)}


def _classes(network: Any) -> list[str]:
    config = network.pretrained_cfg
    if getattr(network, "num_classes", 0) != config.get("num_classes"):
        return []
    if not (subset := data.infer_imagenet_subset(network)) or config.get("label_names"):
        return list(config.get("label_names") or ())
    imagenet = data.ImageNetInfo(subset)
    return [imagenet.index_to_description(label).partition(",")[0] for label in range(imagenet.num_classes())]
