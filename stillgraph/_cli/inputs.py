"""Turns `--input` and `--size` into example tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._runtime import images
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import sample_files, samples
from stillgraph._torch.modules import modules_of

_DTYPES = "float32 float16 float64 int64 int32 int16 int8 uint8 bool".split()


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


def example_arguments(
    model: Callable[..., Any],
    inputs: Sequence[str],
    size: tuple[int, int] | None,
    fit: str | None,
    is_batched: bool = False,
) -> tuple[tuple[Any, ...], ImageSpec | None]:
    """The model's arguments, and how the first photo among them was fitted."""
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
    return samples.arguments_for(model, tensors), specs[0] if specs else None
