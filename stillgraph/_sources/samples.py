"""Turns what users pass as inputs and samples into calls of their model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillgraph._base.errors import UsageError
from stillgraph._sources import sample_files
from stillgraph._sources.source import Signature, Source
from stillgraph._sources.trees import Call, describe, unique_names
from stillgraph._sources.variation import Variation
from stillgraph._torch.modules import modules_of
from stillgraph.rewrites.padding.padder import MAX_TENSOR_BYTES

Model = Callable[..., Any]


@dataclass
class Input:
    name: str
    load: Callable[[], Call]  # files are read when needed, so that a large folder takes little memory
    is_noise: bool = False  # made up from a shape

    @classmethod
    def of(cls, name: str, call: Call, is_noise: bool = False) -> Input:
        return cls(name, functools.partial(lambda call: call, call), is_noise)


@dataclass(frozen=True)
class Prepared:
    """A sample that a library's own processor makes tensors of, when they are needed."""

    name: str
    tensors: Callable[[], Sequence[torch.Tensor]]


def takes_image_list(model: Model) -> bool:
    """torchvision's detectors take one list of [3, H, W] images."""
    return any(kind.__module__.startswith("torchvision.models.detection") for kind in type(model).__mro__)


def device_of(model: Model) -> torch.device:
    weights = (weight for module in modules_of(model) for weight in module.parameters(recurse=False))
    return next((weight.device for weight in weights), torch.device("cpu"))


def arguments_for(model: Model, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    return (list(tensors),) if takes_image_list(model) and tensors[0].dim() == 3 else tuple(tensors)


def listed(samples: Any) -> Iterator[tuple[str, Any]]:
    """Each sample with a name of its own. Folders are opened, files are not."""
    if isinstance(samples, (str, os.PathLike, torch.Tensor, np.ndarray)):
        samples = [samples]
    if not isinstance(samples, Iterable) or isinstance(samples, Mapping):
        raise UsageError(
            f"samples is a list of argument tuples, tensors or files, or a folder; got {type(samples).__name__}."
        )
    names: set[str] = set()
    for place, sample in enumerate(samples):
        for item in sample_files.files_in(sample) if isinstance(sample, (str, os.PathLike)) else [sample]:
            (name,) = unique_names([item.name if isinstance(item, (Path, Prepared)) else f"sample {place}"], names)
            names.add(name)
            yield name, item


def as_call(
    source: Source,
    sample: Any,
    kwargs: Mapping[str, Any] | None,
    inputs: Signature,
    fit: str | None,
    like: Call | None = None,
) -> Call:
    """`inputs` tells the size for photos. A file's arrays take the places of the tensors of `like`, if given."""
    sample = tuple(sample.tensors()) if isinstance(sample, Prepared) else sample
    if not isinstance(sample, (Path, torch.Tensor, np.ndarray)):
        return source.prepared(source.call_of(sample, kwargs))
    if isinstance(sample, torch.Tensor):
        tensors = [sample]
    else:
        arrays = source.read_sample(sample, inputs, fit) if isinstance(sample, Path) else [sample]
        tensors = [torch.from_numpy(np.array(array, order="C")).to(device_of(source.model)) for array in arrays]
    if like is not None and len(tensors) == len(like.tensors):
        return source.prepared(like.replaced(tensors))
    return source.prepared(Call.of(arguments_for(source.model, tensors), kwargs))


def _noise_like(shape: torch.Tensor, device: torch.device, seed: int) -> torch.Tensor:
    """Floats from 0 to 1, random booleans, and zeros for integers, since these may be indices."""
    uniform = torch.rand(shape.shape, generator=torch.Generator().manual_seed(seed))
    return (uniform > 0.5 if shape.dtype == torch.bool else uniform).to(device, shape.dtype)


def require_room(name: str, tensor: torch.Tensor) -> None:
    needed = tensor.numel() * tensor.itemsize
    if needed > MAX_TENSOR_BYTES:
        raise UsageError(
            f"The input {name}, {describe(tensor)}, would take {needed / 2**30:.1f} GiB, "
            f"and the limit for one tensor is {MAX_TENSOR_BYTES >> 30} GiB. Choose a smaller shape."
        )


def example_input(source: Source, args: Any, kwargs: Mapping[str, Any] | None, name: str) -> Input:
    source.require_fit(call := source.call_of(args, kwargs))
    if not call.tensors:
        raise UsageError(
            "The arguments hold no tensor or array. Pass them as a tuple, as in export(model, (image,), path)."
        )
    named = dict(zip(unique_names(source.input_names(call)), call.tensors, strict=True))
    device = device_of(source.model)
    if device.type == "meta":
        raise UsageError(
            "The model's weights are meta tensors, which have no values. Load real weights; inputs may be meta."
        )
    real = {own: x.device for own, x in named.items() if not x.is_meta and x.dim() and any(x is y for y in call.leaves)}
    for own, tensor in named.items():
        if len(set(real.values())) > 1:
            raise UsageError(f"The inputs are on several devices: {', '.join(f'{n} on {d}' for n, d in real.items())}.")
        if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
            raise UsageError(f"The input {own} is complex, quantised or sparse. Only dense real tensors can be inputs.")
        require_room(own, tensor)
    device = next(iter(real.values()), device)
    filled = [_noise_like(t, device, seed) if t.is_meta else t for seed, t in enumerate(call.tensors)]
    return Input.of(name, call.replaced(filled), is_noise=any(tensor.is_meta for tensor in call.tensors))


def sample_inputs(
    source: Source, example: Call, samples: Any, kwargs: Mapping[str, Any] | None, fit: str | None, variation: Variation
) -> list[Input]:
    """Further inputs of an export. Each is read once here, so that a bad one fails at once."""
    names = unique_names(source.input_names(example))
    signature: Signature = {
        name: (str(x.dtype).removeprefix("torch."), variation.shape_of(place, x))
        for place, (name, x) in enumerate(zip(names, example.tensors, strict=True))
    }
    inputs = []
    for name, sample in listed(samples):
        given = Input(name, functools.partial(as_call, source, sample, kwargs, signature, fit, example))
        call = given.load()
        call.check_like(example, name, variation.shape_of)
        inputs += items_of(given, call, variation)
    return inputs


def items_of(given: Input, call: Call, variation: Variation) -> list[Input]:
    """With a dynamic batch, each item is a call of its own."""
    variation.require_fit(call, given.name)
    if not variation.is_batched:
        return [given]

    def item(place: int) -> Call:
        return variation.item(given.load(), place)

    names = variation.item_names(given.name, call)
    return [Input(name, functools.partial(item, place), given.is_noise) for place, name in enumerate(names)]
