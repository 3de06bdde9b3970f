"""The steps by which a model of sentence-transformers makes one embedding of its tokens'."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


@dataclass(frozen=True)
class Recipe:
    pooling: str
    is_normalised: bool
    most_tokens: int | None
    unknown: str | None  # why it cannot be followed

    def embed(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask[..., None].to(hidden.dtype)
        if self.pooling == "mean":
            pooled = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        else:
            pooled = hidden[:, 0] if self.pooling == "cls" else hidden.masked_fill(weights == 0, -1e9).amax(1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.is_normalised else pooled


def recipe_of(name: str, hub: dict[str, Any]) -> Recipe | None:
    """None for any other model."""

    def read(file: str) -> Any:
        try:
            path = cached_file(name, file, **{key: x for key, x in hub.items() if key != "trust_remote_code"})
        except OSError:
            return None
        return path and json.loads(Path(path).read_text(encoding="utf-8"))

    folders = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json") or ()}
    if "Pooling" not in folders:
        return None
    config = read(f"{folders['Pooling']}/config.json") or {}
    modes = [key.removeprefix("pooling_mode_") for key, x in config.items() if "pooling_mode_" in key and x is True]
    pooling = str(config.get("pooling_mode") or " and ".join(_POOLINGS.get(mode, mode) for mode in modes))
    others = sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"})
    unknown = None if pooling in _POOLINGS.values() else f"its pooling is {pooling or 'not known'}"
    most = (read("sentence_bert_config.json") or {}).get("max_seq_length")
    return Recipe(pooling, "Normalize" in folders, most, f"it has a step {others[0]}" if others else unknown)
