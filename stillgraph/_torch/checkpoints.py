"""Loads weights as training leaves them, without running any code from the file."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillgraph._base.errors import UsageError, first_line
from stillgraph._runtime.onnx_files import existing_file
from stillgraph._torch.sample_files import load_torch_file

State = dict[str, torch.Tensor]

_USUAL_KEYS = ("", "model", "state_dict", "model.state_dict", "state_dict.model")
_DEEPEST = 4
_CLASS_HEADS = ("cls_score", "cls_logits", "classification_head", "classifier", "fc.", "head.", "heads.")
_COUNTER = "num_batches_tracked"


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return path.suffix.lower() == ".safetensors" or (start[8:] == b"{" and struct.unpack("<Q", start[:8])[0] < 1 << 27)


def _read(path: Path) -> Any:
    if _is_safetensors(path):
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return load_file(path)
        except (SafetensorError, OSError, json.JSONDecodeError) as error:
            raise UsageError(f"{path} is not a whole safetensors file ({first_line(error)}).") from error
    return load_torch_file(path)


@dataclass
class _Candidate:
    nest: str  # the keys of the dicts around it, joined by dots
    prefix: str
    state: State
    fit: tuple[int, int]  # how many of the model's keys it has, and how many of those with the model's shape

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.nest, self.prefix.rstrip(".")]))

    def equals(self, other: _Candidate) -> bool:
        return self.state.keys() == other.state.keys() and all(
            torch.equal(x, other.state[k]) for k, x in self.state.items()
        )


def _state_dicts(stored: Any, nest: tuple[str, ...] = ()) -> Iterator[tuple[str, State]]:
    if isinstance(stored, Mapping) and len(nest) <= _DEEPEST:
        if tensors := {str(k).replace("_orig_mod.", ""): v for k, v in stored.items() if isinstance(v, torch.Tensor)}:
            yield ".".join(nest), tensors
        for key, inner in stored.items():
            yield from _state_dicts(inner, (*nest, str(key)))


def _candidates(nest: str, state: State, wanted: Mapping[str, Any]) -> list[_Candidate]:
    """One for each prefix under which keys fit. What lies beside it (a loss, a metric) is not the model's."""
    prefixes = {"".join(f"{part}." for part in key.split(".")[:depth]) for key in state for depth in range(_DEEPEST)}
    found: list[_Candidate] = []
    for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
        if not prefix or any(prefix + key in state or f"{prefix}{key}_orig" in state for key in wanted):
            own = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
            own = _with_masks_folded(own, wanted)
            shapes = [own[key].shape == getattr(wanted[key], "shape", None) for key in wanted if key in own]
            found.append(_Candidate(nest, prefix, own, (len(shapes), sum(shapes))))
    return found


def _chosen(path: Path, wanted: Mapping[str, Any], key: str | None) -> tuple[State, str | None]:
    """The weights, and a note if the file has others that would fit."""
    stored = _read(path)
    found = [candidate for nest, state in _state_dicts(stored) for candidate in _candidates(nest, state, wanted)]
    if not found:
        holds = (
            f"the keys {_some(list(map(str, stored)))}" if isinstance(stored, Mapping) else f"a {type(stored).__name__}"
        )
        raise UsageError(f"{path} holds {holds}, not a state dict, nor one under model or state_dict.")
    most = max(candidate.fit[0] for candidate in found)
    fitting = [candidate for candidate in found if 2 * candidate.fit[0] >= most > 0] or [
        max(found, key=lambda c: len(c.state))
    ]
    if key is None:
        usual = [candidate for candidate in fitting if candidate.nest in _USUAL_KEYS] or fitting
        allowed = [candidate for candidate in usual if candidate.name in _USUAL_KEYS] or usual
    else:
        allowed = [c for c in fitting if c.name == key] or [c for c in fitting if f".{key}." in f".{c.name}."]
    if not allowed:
        raise UsageError(f"{path} has no such model under {key!r}. It has {_listed(fitting)}.")
    best, *rivals = (candidate for candidate in allowed if candidate.fit == max(other.fit for other in allowed))
    if rivals := [rival for rival in rivals if not rival.equals(best) and best.name]:
        raise UsageError(
            f"{path} holds more than one model that fits: {_listed([best, *rivals])}. "
            f"Choose one, as in --weights-key {rivals[0].name}."
        )
    others = [c for c in fitting if c is not best and not c.equals(best)]
    inside = tuple(
        c.prefix.removeprefix(best.prefix) for c in others if c.nest == best.nest and c.prefix.startswith(best.prefix)
    )
    state = {name: x for name, x in best.state.items() if name in wanted or not name.startswith(inside)}
    if key or not others:
        return state, None
    return state, f"{path}: loaded {_listed([best])}. It also holds {_listed(others)}; --weights-key chooses another."


def _listed(candidates: list[_Candidate]) -> str:
    return " and ".join(repr(candidate.name) if candidate.name else "the top level" for candidate in candidates)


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


def load_checkpoint(
    model: torch.nn.Module, path: Path, is_from_scratch: bool = False, key: str | None = None
) -> str | None:
    """Gives a note for the user, if there is one.

    `is_from_scratch`: it is torchvision's variant for no weights, whose norm layers may not be the trained ones.
    """
    wanted = model.state_dict()
    state, note = _chosen(existing_file(path, "a checkpoint"), wanted, key)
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
    return note
