"""The example for an ONNX file. What the file says of an input need not be given again."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from stillgraph._base.errors import UsageError
from stillgraph._cli.inputs import Example, from_shape
from stillgraph._onnx.declared import Declared, input_flags, is_fixed
from stillgraph._runtime import images
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import sample_files
from stillgraph._sources.onnx_file import OnnxFile


def example_for(original: OnnxFile, given: Sequence[str], size: tuple[int, int] | None, fit: str | None) -> Example:
    """Each of `given` is for the input that it names, as in `ids=1x12`, or else for the next one."""
    declared, found, specs = original.file.inputs, dict[str, torch.Tensor](), list[ImageSpec]()
    named = {text: text.rpartition("=") for text in given if text.rpartition("=")[0] in declared}
    for name, _, text in named.values():
        found[name] = _tensors(text, declared[name], size, fit, specs)[0]
    for text in (text for text in given if text not in named):
        if not (free := [name for name in declared if name not in found]):
            raise UsageError(f"--input {text} is one too many. The inputs are {', '.join(declared)}.")
        if "=" in text and not Path(text).exists():
            raise UsageError(f"--input {text} names no input. The inputs are {', '.join(declared)}.")
        tensors = _tensors(text, declared[free[0]], size, fit, specs, free)
        if len(tensors) > len(free):
            raise UsageError(f"{text} has {len(tensors)} arrays, for the inputs {', '.join(free)}.")
        found |= zip(free, tensors, strict=False)
    if missing := {name: kind for name, kind in declared.items() if name not in found and not is_fixed(kind)}:
        sizes = dict.fromkeys(n for _, shape in missing.values() for n in shape or ["its shape"] if isinstance(n, str))
        raise UsageError(
            f"{original.file.path.name} leaves these sizes open: {', '.join(sizes)}. Add "
            f"{' '.join(input_flags(missing))} with numbers for the capitals, or give a real input as --input FILE."
        )
    for name in declared.keys() - found.keys():
        dtype, shape = declared[name]
        found[name] = torch.empty(list(map(int, shape or ())), dtype=getattr(torch, dtype), device="meta")
    first = Path(given[0]).name if given else ""
    return Example(tuple(found[name] for name in declared), specs[0] if specs else None, first)


def _tensors(
    text: str,
    declared: Declared,
    size: tuple[int, int] | None,
    fit: str | None,
    specs: list[ImageSpec],
    names: Sequence[str] = (),
) -> list[torch.Tensor]:
    """`specs` learns how a photo was fitted."""
    path, (dtype, shape) = Path(text), declared
    if path.is_dir():
        raise UsageError(f"--input {text} is a folder. Pass it as --samples.")
    if not path.exists():
        return [from_shape(text, getattr(torch, dtype))]
    if not sample_files.is_image(path):
        return [torch.tensor(array) for array in sample_files.read_arrays(path, names)]
    pixels, sizes = images.read_photo(path), list(shape or (1, 3, "height", "width"))
    sides = [n if isinstance(n, int) else own for n, own in zip(sizes[-2:], size or pixels.shape, strict=False)]
    specs.append(images.image_spec_for(dtype, [*sizes[:-2], *sides], path, fit))
    return [torch.from_numpy(images.fit_photo(pixels, specs[-1]).array.astype(dtype))]
