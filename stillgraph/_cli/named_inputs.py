"""The example, the samples and the options that a model by name brings with it."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.options import Options
from stillgraph._cli.inputs import Example
from stillgraph._runtime import images
from stillgraph._sources import sample_files
from stillgraph._sources.named import photo_fit
from stillgraph._sources.named.source import NamedSource
from stillgraph._sources.samples import Prepared
from stillgraph._sources.source import Source
from stillgraph._verification.checker import Checker
from stillgraph._verification.references.eager import eager_case

_AXES = {"text": "tokens", "audio": "samples"}


def example_for(
    source: NamedSource, files: Sequence[Path], size: tuple[int, int] | None, fit: str | None, options: Options
) -> tuple[Example, Options]:
    """The first sample is the example."""
    if source.named.takes != "photos" and (size or fit or options.any_photo):
        raise UsageError(f"--size, --fit and --any-photo are for photos, and this model takes {source.named.takes}.")
    first = next(source.samples_in(files, size))
    example = Example(tuple(_tensors_of(first)), None, first.name)
    example, options = completed(source, example, files, fit, options)
    return example, dataclasses.replace(options, samples=options.samples[1:])


def completed(
    source: NamedSource, example: Example, files: Sequence[Path], fit: str | None, options: Options
) -> tuple[Example, Options]:
    """The samples get the example's size, and the options what the user has left open."""
    if fit and not options.any_photo:
        raise UsageError("This model's own processor fits the photos. --fit goes with --any-photo only.")
    shape = example.args[0].shape
    if source.named.takes == "photos" and len(shape) != 4:
        raise UsageError(f"This model takes images of [batch, 3, height, width]; got {list(shape)}.")
    size = (shape[2], shape[3]) if source.named.takes == "photos" else None
    example = dataclasses.replace(example, image=photo_fit.spec_of(source.named, size) if size else None)
    if options.any_photo and size and files:
        return _with_any_photo(source, example, files, fit, options)
    if options.any_photo:
        raise UsageError("--any-photo needs a model that takes photos, and some as --samples.")
    options = dataclasses.replace(options, samples=_with_padding(source, list(source.samples_in(files, size))))
    if source.named.lengths and not options.dynamic_axes and len(shape) > 1:
        longest = max([shape[1], *(_tensors_of(sample)[0].shape[1] for sample in options.samples)])
        options = _with_varying_length(source, longest, options)
    return example, options


def samples_for(checker: Checker, source: Source, files: Sequence[Path]) -> list[Path | Prepared]:
    """For a file that exists, whose images have its size."""
    if not isinstance(source, NamedSource) or ((checker.manifest and checker.manifest.image) or {}).get("any_photo"):
        return list(files)
    _, shape = next(iter(checker.inputs.values()), ("", ()))
    is_fixed = len(shape) == 4 and all(isinstance(side, int) for side in shape[2:])
    return _with_padding(source, list(source.samples_in(files, (shape[2], shape[3]) if is_fixed else None)))


def _tensors_of(sample: Path | Prepared) -> Sequence[torch.Tensor]:
    return sample.tensors() if isinstance(sample, Prepared) else [*map(torch.tensor, sample_files.read_arrays(sample))]


def _with_varying_length(source: NamedSource, longest: int, options: Options) -> Options:
    assert isinstance(options.capacity, dict)
    axis, (*smaller, most) = _AXES[source.named.takes], source.named.lengths
    tiers = *smaller, max(most, longest)
    if axis not in options.capacity:
        print(f"Note: the length may vary, as with --capacity {axis}={':'.join(map(str, tiers))}.", file=sys.stderr)
    axes = {name: {1: axis} for name in source.named.input_names}
    return dataclasses.replace(options, dynamic_axes=axes, capacity={axis: tiers, **options.capacity})


def _with_padding(source: NamedSource, samples: list[Path | Prepared]) -> list[Path | Prepared]:
    """No single line has a zero in its mask, and the lines of a batch do."""
    names = list(source.named.input_names)
    if source.named.takes != "text" or "attention_mask" not in names or not samples:
        return samples
    tensors = [x.clone() for x in _tensors_of(samples[0])]
    mask = tensors[names.index("attention_mask")]
    mask[..., -1] = 0
    return [*samples, Prepared(f"{samples[0].name}, last token masked", lambda: tensors)] if mask.any() else samples


def _with_any_photo(
    source: NamedSource, example: Example, files: Sequence[Path], fit: str | None, options: Options
) -> tuple[Example, Options]:
    """The file then fits and normalises the photo, in the processor's place."""
    assert example.image
    if example.image.fit == "processor":
        raise UsageError("No letterbox or stretch gives what this model's processor does. Leave out --any-photo.")
    spec = dataclasses.replace(example.image, fit=fit or example.image.fit.replace("crop", "stretch"), crop=1.0)
    image = torch.from_numpy(images.fit_photo(images.read_photo(files[0]), spec.plain).array)
    has_boxes = "boxes" in eager_case(source, example.name, source.call_of(example.args, None)).output_names
    boxes = options.boxes or ["boxes"] * has_boxes
    return Example((image,), spec, example.name), dataclasses.replace(options, samples=list(files), boxes=boxes)
