"""Loads weights as training leaves them, without running any code from the file."""

from __future__ import annotations

import json
import struct
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from stillgraph._base.errors import UsageError, first_line
from stillgraph._onnx.files import existing_file
from stillgraph._sources.sample_files import load_torch_file

State = dict[str, Any]  # tensors, and the modules' extra states
Versions = dict[str, Any]  # by module, as in a state dict's `_metadata`

_USUAL_KEYS = ("", "model", "state_dict", "model.state_dict", "state_dict.model")
_DEEPEST = 4
_INDEX = ".index.json"
_EXTRA = "_extra_state"
_COUNTER = "num_batches_tracked"


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(9)
    return path.suffix.lower() == ".safetensors" or (start[8:] == b"{" and struct.unpack("<Q", start[:8])[0] < 1 << 27)


def files_of_checkpoint(given: Path) -> list[Path]:
    """The file itself; or an index and then its shards. A folder stands for the one checkpoint in it."""
    if given.is_dir():
        found = next(filter(None, (sorted(given.glob(f"[!.]*{end}")) for end in (_INDEX, ".safetensors", ".bin"))), [])
        found = [path for path in found if path.name.endswith(f".safetensors{_INDEX}")] or found
        if len(found) != 1:
            holds = _some([path.name for path in found]) or f"no .safetensors file and no {_INDEX} file"
            raise UsageError(f"The folder {given} holds {holds}. Name the checkpoint's own file.")
        given = found[0]
    if existing_file(given, "a checkpoint").suffix.lower() != ".json":
        return [given]
    try:
        shards = sorted(set(json.loads(given.read_bytes())["weight_map"].values()))
        return [given, *(existing_file(given.parent / shard, f"a shard that {given.name} lists") for shard in shards)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{given} is no index of shards: it needs a weight_map, from keys to files.") from error


def _read(path: Path) -> Any:
    first, *shards = files_of_checkpoint(path)
    return {key: x for shard in shards for key, x in _read_file(shard).items()} if shards else _read_file(first)


def _read_file(path: Path) -> Any:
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
    versions: Versions
    fit: tuple[int, int]  # how many of the model's keys it has, and how many of those with the model's shape

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.nest, self.prefix.rstrip(".")]))

    def equals(self, other: _Candidate) -> bool:
        return self.state.keys() == other.state.keys() and all(
            torch.equal(x, other.state[k]) for k, x in self.state.items() if isinstance(x, torch.Tensor)
        )


def _state_dicts(stored: Any, nest: tuple[str, ...] = ()) -> Iterator[tuple[str, State, Versions]]:
    if isinstance(stored, Mapping) and len(nest) <= _DEEPEST:
        own = {str(k): v for k, v in stored.items() if isinstance(v, torch.Tensor) or str(k).endswith(_EXTRA)}
        if own:
            versions = {f"{name}.".lstrip("."): v for name, v in getattr(stored, "_metadata", {}).items()}
            yield ".".join(nest), _uncompiled(own), _uncompiled(versions)
        for key, inner in stored.items():
            if str(key) not in own:
                yield from _state_dicts(inner, (*nest, str(key)))


def _uncompiled(entries: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_orig_mod.", ""): value for key, value in entries.items()}


def _under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) else None


def _candidates(nest: str, state: State, versions: Versions, wanted: Mapping[str, Any]) -> list[_Candidate]:
    """One for each prefix under which keys fit. What lies beside it (a loss, a metric) is not the model's."""
    prefixes = {"".join(f"{part}." for part in key.split(".")[:depth]) for key in state for depth in range(_DEEPEST)}
    found: list[_Candidate] = []
    for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
        if not prefix or any(prefix + key in state or f"{prefix}{key}_orig" in state for key in wanted):
            own = _with_masks_folded(_under(prefix, state), wanted)
            shapes = [_shape(own[key]) == _shape(wanted[key]) for key in wanted if key in own]
            found.append(_Candidate(nest, prefix, own, _under(prefix, versions), (len(shapes), sum(shapes))))
    return found


def _chosen(path: Path, wanted: Mapping[str, Any], key: str | None) -> tuple[State, Versions, str | None]:
    """The weights, and a note if the file has others that would fit."""
    stored = _read(path)
    found = [candidate for parts in _state_dicts(stored) for candidate in _candidates(*parts, wanted)]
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
        return state, best.versions, None
    return (
        state,
        best.versions,
        f"{path}: loaded {_listed([best])}. It also holds {_listed(others)}; --weights-key chooses another.",
    )


def _listed(candidates: list[_Candidate]) -> str:
    return " and ".join(repr(candidate.name) if candidate.name else "the top level" for candidate in candidates)


def _with_masks_folded(state: State, wanted: Mapping[str, Any]) -> State:
    for name in [key for key in wanted if key not in state and {f"{key}_orig", f"{key}_mask"} <= state.keys()]:
        state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


class KeysDiffer(UsageError):
    def __init__(self, path: Path, problems: Mapping[str, list[str]], state: State) -> None:
        listed = "".join(f"\n  {len(keys)} {kind}: {_some(keys)}" for kind, keys in problems.items() if keys)
        super().__init__(f"The keys of {path} do not fit the model.{listed}")
        self.state = state


def resized_keys(state: State, wanted: Mapping[str, Any]) -> dict[str, tuple[list[int], list[int]]]:
    """Each with its stored shape and the model's."""
    shapes = {key: (_shape(state[key]), _shape(wanted[key])) for key in state if key in wanted}
    return {key: (stored, own) for key, (stored, own) in shapes.items() if stored and own and stored != own}


def _with_versions(state: State, versions: Versions, wanted: Mapping[str, Any]) -> State:
    """Modules migrate keys by the version that was stored. Without one, the model's very keys are of its version."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = {name.rstrip("."): version for name, version in versions.items()}
    if not versions and state.keys() >= {key for key in wanted if not key.endswith(_COUNTER)}:
        versioned._metadata = getattr(wanted, "_metadata", None)
    return cast(State, versioned)


def load_checkpoint(
    model: torch.nn.Module, path: Path, is_from_scratch: bool = False, key: str | None = None
) -> str | None:
    """Gives a note for the user, if there is one.

    `is_from_scratch`: it is torchvision's variant for no weights, whose norm layers may not be the trained ones.
    """
    wanted = model.state_dict()
    state, versions, note = _chosen(path, wanted, key)
    if is_from_scratch and any(
        key.endswith(_COUNTER) and key not in state and key.replace(_COUNTER, "bias") in state for key in wanted
    ):
        raise UsageError(
            f"{path} was trained with frozen batch norm, as torchvision's pretrained detectors have it. The model "
            "as built here has another norm layer, and perhaps another eps. Add --like DEFAULT."
        )
    resized: dict[str, Any] = {}
    try:
        missing, unexpected = model.load_state_dict(_with_versions(state, versions, wanted), strict=False)
    except Exception as error:  # a module's own loading code may raise anything
        if not (resized := resized_keys(state, wanted)):
            raise UsageError(f"The model does not take the weights of {path}: {error}") from error
        missing, unexpected = [k for k in wanted if k not in state], [k for k in state if k not in wanted]
    pointers = {key: x.data_ptr() for key, x in model.state_dict().items() if _shape(x) is not None}
    loaded = {pointers[key] for key in pointers if key in state}  # safetensors stores tied weights once
    problems = {
        "missing": [key for key in missing if not key.endswith(_COUNTER) and pointers.get(key) not in loaded],
        "unexpected": [key for key in unexpected if not key.endswith(_COUNTER)],
        "of another shape": [f"{key} {stored} for {own}" for key, (stored, own) in resized.items()],
    }
    if any(problems.values()):
        raise KeysDiffer(path, problems, state)
    return note
