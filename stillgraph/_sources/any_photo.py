"""A model behind `fit`: it takes a photo of any size, and gives its boxes in that photo's pixels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Array
from stillgraph._heap.parts import AroundModel
from stillgraph._runtime import images
from stillgraph._runtime.images import ImageSpec
from stillgraph._sources import sample_files
from stillgraph._sources.samples import device_of, takes_image_list
from stillgraph._sources.source import Signature, Source
from stillgraph._sources.trees import Call, describe, tensor_paths

PHOTO = "photo"
AXES = {0: "height", 1: "width"}


def fit(photo: torch.Tensor, spec: ImageSpec) -> tuple[torch.Tensor, torch.Tensor]:
    """The image as [3, height, width], and the photo's left, top, width and height in it."""
    if not photo.numel():
        raise ValueError("the photo has no pixels")
    fitted = images.fit_photo(images.read_photo(photo.cpu().numpy()), dataclasses.replace(spec, layout="CHW"))
    size = (round(scale * side) for scale, side in zip(fitted.scale, fitted.photo_size, strict=True))
    return torch.from_numpy(fitted.array).to(photo.device), torch.tensor([*fitted.offset, *size], device=photo.device)


def _as_the_model_takes_it(image: torch.Tensor, placement: torch.Tensor, spec: ImageSpec) -> torch.Tensor:
    if spec.fill:
        left, top, width, height = placement
        rows, columns = torch.arange(spec.height).to(placement)[:, None], torch.arange(spec.width).to(placement)
        is_photo = (rows >= top) & (rows < top + height) & ((columns >= left) & (columns < left + width))
        image = image.where(is_photo, spec.fill)
    if spec.mean:
        image = (image - image.new_tensor(spec.mean)[:, None, None]) / image.new_tensor(spec.std)[:, None, None]
    return image


def _in_photo(boxes: torch.Tensor, photo: torch.Tensor, placement: torch.Tensor) -> torch.Tensor:
    """Columns after the four corners, such as a score, stay as they are."""
    size = torch.tensor([photo.shape[1], photo.shape[0]] * 2, device=boxes.device).to(boxes.dtype)
    offset, fitted = placement.to(boxes).view(2, 2).repeat(1, 2)
    corners = ((boxes[..., :4] - offset) * (size / fitted)).clamp(min=0).minimum(size)
    return torch.cat([corners, boxes[..., 4:]], -1)


class _BehindFit(AroundModel):
    def __init__(self, model: Any, spec: ImageSpec) -> None:
        self.model, self.spec, self.takes_list = model, spec, takes_image_list(model) and spec.layout == "CHW"

    def __call__(self, first: Any, *args: Any, **kwargs: Any) -> Any:
        photo, first, placement = self._fitted(first)
        result = self.model(first, *args, **kwargs)
        if not self.spec.boxes:
            return result
        found = Call.of((result,))
        tensors = zip(map("".join, tensor_paths(result)), found.tensors, strict=True)
        mapped = [
            _in_photo(x, photo, placement) if at in self.spec.boxes and x.shape[-1:] != (0,) else x for at, x in tensors
        ]
        return found.with_tensors(mapped)[0][0]

    def _fitted(self, argument: Any) -> tuple[torch.Tensor, Any, torch.Tensor]:
        call = Call.of(([argument] if self.takes_list and isinstance(argument, torch.Tensor) else argument,))
        photo, *others = call.tensors
        image, placement = fit(photo, self.spec.plain)
        image = _as_the_model_takes_it(image, placement, self.spec)
        return photo, call.with_tensors([image if self.spec.layout == "CHW" else image[None], *others])[0][0], placement


class AnyPhoto(Source):
    """The first tensor of the model's first argument is the image."""

    def __init__(self, inner: Source, spec: ImageSpec) -> None:
        if not inner.is_torch:
            raise UsageError(f"any_photo needs a torch model, and {inner.name} is a file. Call fit before it instead.")
        super().__init__(_BehindFit(inner.model, spec))
        self._inner, self._spec, self.classes = inner, spec, inner.classes

    def input_names(self, call: Call) -> list[str]:
        return [PHOTO, *self._inner.input_names(call)[1:]]

    def read_sample(self, path: Path, inputs: Signature, fit: str | None) -> list[Array]:
        assert self._spec.any_photo
        if sample_files.is_image(path):
            return [images.within(images.read_photo(path), self._spec.any_photo).array]
        return super().read_sample(path, inputs, fit)

    def prepared(self, call: Call) -> Call:
        """An image as the model takes it becomes a photo."""
        first, *others = call.tensors or [torch.empty(0)]
        if not first.is_floating_point() or first.shape[:-2] not in ((3,), (1, 3)):
            return call
        if not 0 <= float(first.min()) <= float(first.max()) <= 1:
            raise UsageError(
                f"With any_photo the model gets RGB from 0 to 1, and this image has values from {first.min():g} to "
                f"{first.max():g}. Scale and normalise it inside the model."
            )
        photo = (first.reshape(first.shape[-3:]) * 255).round().to(device_of(self.model), torch.uint8)
        return call.replaced([photo.permute(1, 2, 0).contiguous(), *others])


def spec_for(example: Call, largest: Sequence[int], given: ImageSpec | None) -> ImageSpec:
    """`given` tells how the example was made from a photo, if it was."""
    args, _ = example.with_tensors(example.tensors)
    image = next(iter(Call.of(args[:1]).tensors), None)
    if image is None or image.dtype != torch.float32 or image.shape[:-2] not in ((3,), (1, 3)):
        got = "no tensor" if image is None else describe(image)
        raise UsageError(
            f"With any_photo, the first argument is one float32 image, [3, H, W] or [1, 3, H, W]; got {got}."
        )
    (height, width), layout, room = image.shape[-2:], "NCHW"[-image.dim() :], [int(side) for side in largest]
    spec = given or ImageSpec(height, width)
    return dataclasses.replace(spec, height=height, width=width, layout=layout, any_photo=room)
