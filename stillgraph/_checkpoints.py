"""Loads weights as training leaves them, without running any code from the file."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stillgraph._errors import UsageError, first_line
from stillgraph._onnx_files import existing_file
from stillgraph._sample_files import load_torch_file

State = dict[str, torch.Tensor]

_NESTS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights")
_CLASS_HEADS = ("cls_score", "cls_logits", "classification_head", "classifier", "fc.", "head.", "heads.")
_COUNTER = "num_batches_tracked"


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return path.suffix.lower() == ".safetensors" or (start[8:] == b"{" and struct.unpack("<Q", start[:8])[0] < 1 << 27)


def _read(path: Path) -> State:
    stored: Any
    if _is_safetensors(path):
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            stored = load_file(path)
        except (SafetensorError, OSError, json.JSONDecodeError) as error:
            raise UsageError(f"{path} is not a whole safetensors file ({first_line(error)}).") from error
    else:
        stored = load_torch_file(path)
    while isinstance(stored, Mapping) and (
        nest := next((k for k in _NESTS if isinstance(stored.get(k), Mapping)), None)
    ):
        stored = stored[nest]
    tensors = {k: v for k, v in stored.items() if isinstance(v, torch.Tensor)} if isinstance(stored, Mapping) else {}
    if not tensors:
        holds = (
            f"the keys {_some(list(map(str, stored)))}" if isinstance(stored, Mapping) else f"a {type(stored).__name__}"
        )
        raise UsageError(f"{path} holds {holds}, not a state dict, nor one under {' or '.join(_NESTS[:2])}.")
    return {str(key).replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()}


def _without_prefix(state: State, wanted: Mapping[str, Any]) -> State:
    """Strips the prefix under which most keys fit. What lies beside it (a loss, a metric) is not the model's."""
    prefixes = {"".join(f"{part}." for part in key.split(".")[:depth]) for key in state for depth in range(4)}
    best = max(sorted(prefixes, key=len), key=lambda prefix: sum(prefix + key in state for key in wanted))
    return {key.removeprefix(best): tensor for key, tensor in state.items() if key.startswith(best)}


def _with_masks_folded(state: State, wanted: Mapping[str, Any]) -> State:
    for name in [key for key in wanted if key not in state and {f"{key}_orig", f"{key}_mask"} <= state.keys()]:
        state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def _classes_hint(model: torch.nn.Module, state: State, resized: list[str]) -> str:
    heads = [key for key in resized if any(part in key for part in _CLASS_HEADS) and "bbox" not in key]
    if not heads:
        return ""
    modules = dict(model.named_modules())
    key = heads[0]
    owners = [module for name, module in modules.items() if key.startswith(f"{name}.")]
    classes = next((getattr(m, a) for m in owners for a in ("num_classes", "num_columns") if hasattr(m, a)), None)
    rows, own_rows = len(state[key]), len(model.state_dict()[key])
    trained = rows * (classes or own_rows) // own_rows
    return f"\nIt seems to have another number of classes: try --arg num_classes={trained}."


def load_checkpoint(model: torch.nn.Module, path: Path, is_from_scratch: bool = False) -> None:
    """`is_from_scratch`: it is torchvision's variant for no weights, whose norm layers may not be the trained ones."""
    wanted = model.state_dict()
    state = _with_masks_folded(_without_prefix(_read(existing_file(path, "a checkpoint")), wanted), wanted)
    if is_from_scratch and any(
        key.endswith(_COUNTER) and key not in state and key.replace(_COUNTER, "bias") in state for key in wanted
    ):
        raise UsageError(
            f"{path} was trained with frozen batch norm, as torchvision's pretrained detectors have it. The model "
            "as built here has another norm layer, and perhaps another eps. Add --like DEFAULT."
        )
    pointers = {wanted[key].data_ptr() for key in wanted if key in state}  # safetensors stores tied weights once
    problems = {
        "missing": [
            k for k in wanted if k not in state and not k.endswith(_COUNTER) and wanted[k].data_ptr() not in pointers
        ],
        "unexpected": [key for key in state if key not in wanted and not key.endswith(_COUNTER)],
        "of another shape": [key for key in state if key in wanted and state[key].shape != wanted[key].shape],
    }
    if any(problems.values()):
        resized = problems["of another shape"]
        problems["of another shape"] = [f"{k} {list(state[k].shape)} for {list(wanted[k].shape)}" for k in resized]
        listed = "".join(f"\n  {len(keys)} {kind}: {_some(keys)}" for kind, keys in problems.items() if keys)
        raise UsageError(f"The keys of {path} do not fit the model.{listed}{_classes_hint(model, state, resized)}")
    model.load_state_dict(state, strict=False)
