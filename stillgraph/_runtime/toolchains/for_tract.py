"""Sonos's tract."""

from typing import Any

import tract


def build(path: str, chip: str) -> tuple[Any, Any]:
    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda feed: [value.to_numpy() for value in model.run(list(feed.values()))], []
