"""Turns `--input` and `--size` into example tensors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._runtime import images
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import sample_files, samples
from stillgraph._torch.modules import modules_of

_DTYPES = "float32 float16 float64 int64 int32 int16 int8 uint8 bool".split()


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    image: ImageSpec | None  # how the first photo among them was fitted
    name: str  # of its file or its shape


def parse_size(size: str, option: str = "--size") -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", size)
    if not found:
        raise UsageError(f"{option} is HEIGHTxWIDTH, as in 480x640; got {size!r}.")
    height, width = int(found[1]), int(found[2] or found[1])
    samples.require_room(f"of {option}", torch.empty(3, height, width, device="meta"))
    return height, width


def from_shape(text: str, usual: torch.dtype) -> torch.Tensor:
    shape, _, dtype = text.partition(":")
    extents = re.split("[xX,]", shape)
    if unknown := [extent for extent in extents if not re.fullmatch(r"[1-9]\d{0,17}", extent)]:
        if len(extents) > 1 and "." not in shape and "/" not in shape and any(extent.isdigit() for extent in extents):
            raise UsageError(
                f"--input {text} has the unknown dimension {unknown[0]!r}. A static graph needs a number above 0."
            )
        raise UsageError(f"--input {text} is neither a file nor a shape such as 1x3x300x300:float32.")
    if dtype and dtype not in _DTYPES:
        raise UsageError(f"--input {text} has no known dtype. Choose from {', '.join(_DTYPES)}.")
    try:
        return torch.empty(list(map(int, extents)), dtype=getattr(torch, dtype) if dtype else usual, device="meta")
    except RuntimeError:
        raise UsageError(f"--input {text} has more elements than any memory holds.") from None


def _in_order(inputs: Sequence[str], names: Sequence[str]) -> list[str]:
    """Each of `inputs` is for the argument that it names, as in `ids=1x12`, or else for the next one."""
    parts = {text: text.partition("=") for text in inputs if "=" in text and not Path(text).exists()}
    named = {name: value for name, _, value in parts.values()}
    if unknown := [text for text, (name, _, _) in parts.items() if name not in names]:
        raise UsageError(f"--input {unknown[0]} names no argument. The model takes {', '.join(names) or 'no names'}.")
    if len(named) < sum(text in parts for text in inputs):
        raise UsageError(f"--input names an argument twice: {', '.join(x for x in inputs if x in parts)}.")
    others, ordered = [text for text in inputs if text not in parts], []
    for name in names:
        if named and name not in named and not others:
            raise UsageError(f"The argument {name} comes before {next(iter(named))}, so it needs an --input too.")
        if named:
            ordered.append(named.pop(name) if name in named else others.pop(0))
    return ordered + others


def argument_names(model: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except (ValueError, TypeError, RuntimeError):  # a built-in function, or TorchScript
        return []
    return [name for name, x in parameters.items() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def example_for(
    model: Callable[..., Any],
    names: Sequence[str],
    inputs: Sequence[str],
    size: tuple[int, int] | None,
    fit: str | None,
    is_batched: bool,
) -> Example:
    """`names` are those of the model's arguments."""
    inputs = _in_order(inputs, names)
    weights = (w for module in modules_of(model) for w in module.parameters(recurse=False) if w.is_floating_point())
    usual, device = next((weight.dtype for weight in weights), torch.float32), samples.device_of(model)
    layout = "CHW" if samples.takes_image_list(model) and not is_batched else "NCHW"
    tensors, specs = [], []
    for text in inputs:
        path = Path(text)
        if path.is_dir():
            raise UsageError(f"--input {text} is a folder. Pass it as --samples.")
        if not path.exists():
            tensors.append(from_shape(text, usual))
        elif sample_files.is_image(path):
            pixels = images.read_photo(path)
            height, width = size or pixels.shape[:2]
            specs.append(ImageSpec(height, width, fit or "letterbox", layout))
            tensors.append(torch.from_numpy(images.fit_photo(pixels, specs[-1]).array).to(device, usual))
        else:
            tensors += [torch.tensor(array, device=device) for array in sample_files.read_arrays(path)]
    first = tensors[0]
    if size and not specs and first.shape[-2:] != size:
        raise UsageError(f"--size fits photos, but --input has the shape {list(first.shape)}.")
    if not specs and (size or fit) and first.dim() in (3, 4):
        specs.append(ImageSpec(first.shape[-2], first.shape[-1], fit or "letterbox", "NCHW"[-first.dim() :]))
    return Example(samples.arguments_for(model, tensors), specs[0] if specs else None, Path(inputs[0]).name)
