"""Reads photos, and fits them to a graph's one size. Needs no torch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array
from stillgraph._onnx.files import PathLike, existing_file

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"}
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # of TIFF
_WHITE = (255, 255, 255, 255)


@dataclass(frozen=True)
class ImageSpec:
    """How a photo becomes an input. Letterboxing centres it on `fill`, and cropping keeps its middle."""

    height: int
    width: int
    fit: str = "letterbox"  # or "stretch" or "crop"; "processor" if only the model's own library can do it
    layout: str = "NCHW"  # or "CHW"
    channels: str = "RGB"
    range: tuple[float, float] = (0.0, 1.0)
    any_photo: list[int] = field(default_factory=list)  # the largest height and width, if the file does this itself
    boxes: list[str] = field(default_factory=list)  # the places in the result that it gives in the photo's pixels
    fill: float = 0.0
    crop: float = 1.0  # the share of the photo's tighter side that is kept
    mean: list[float] = field(default_factory=list)  # of each channel, if the input is `(pixels - mean) / std`
    std: list[float] = field(default_factory=list)

    @property
    def plain(self) -> ImageSpec:
        """From 0 to 1, and on black."""
        return replace(self, fill=0.0, mean=[], std=[])

    def stored(self) -> dict[str, Any]:
        entries = asdict(self).items()
        return {key: value for key, value in entries if value != [] and (key, value) not in (("fill", 0), ("crop", 1))}


@dataclass(frozen=True)
class FittedImage:
    """`array` is the graph's input; `boxes_to_photo` maps its boxes back."""

    array: Array
    scale: tuple[float, float]  # x, y
    offset: tuple[int, int]
    photo_size: tuple[int, int]  # width, height

    def boxes_to_photo(self, boxes: Any) -> Array:
        """Boxes as x1, y1, x2, y2 in the input's pixels, to the upright photo's."""
        moved = (np.asarray(boxes, np.float64) - self.offset * 2) / (self.scale * 2)
        clipped: Array = np.clip(moved, 0, self.photo_size * 2).astype(np.float32)
        return clipped


def read_photo(photo: Any) -> Array:
    """A file, a PIL image or a uint8 array as upright RGB: float32 [height, width, 3] in 0..1."""
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)):
            raise UsageError(f"A photo as an array is uint8 [height, width, 3]; got {photo.dtype}{list(photo.shape)}.")
        return _as_rgb(Image.fromarray(photo), "This array")
    if not isinstance(photo, (str, os.PathLike)):
        return _as_rgb(photo, getattr(photo, "filename", None) or "This image")
    path = existing_file(photo, "an image")
    try:
        with Image.open(path) as image:
            return _as_rgb(image, path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} is not a whole JPEG, PNG or WebP image ({first_line(error)}).") from error


def _white_level(image: Image.Image, name: object) -> int:
    """Of grey with more than 8 bits."""
    if image.mode.startswith("I;16"):
        return int(2 ** getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0] - 1)
    if image.mode == "I" and image.format in ("PNG", "PPM"):
        return 65535
    low, high = np.asarray(image).min(), np.asarray(image).max()
    if image.mode == "F" and image.format is None and 0 <= low <= high <= 1:  # made in memory, for this call
        return 1
    raise UsageError(
        f"{name} has {'float' if image.mode == 'F' else 'signed or 32-bit integer'} pixels, here from {low:g} to "
        f"{high:g}, and does not say which value is white. Save it with 8 or 16 bits, or pass a scaled .npy array."
    )


def _as_rgb(image: Image.Image, name: object) -> Array:
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip 16-bit grey at 255
        white = _white_level(image, name)
        is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO  # Pillow minds it up to 8 bits
        grey = np.asarray(ImageOps.exif_transpose(image), np.float32)[..., None] / white
        return np.repeat(1 - grey if is_inverted else grey, 3, axis=2)
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:  # as a viewer shows it; the colour of a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"), np.float32) / np.float32(255)


def fit_photo(pixels: Array, spec: ImageSpec) -> FittedImage:
    if spec.fit == "processor":
        raise UsageError("No letterbox, stretch or crop gives this file's input. Use the model's own processor.")
    height, width = pixels.shape[:2]
    size, ratios = (spec.width, spec.height), (spec.width / width, spec.height / height)
    if spec.fit != "stretch":
        factor = min(ratios) if spec.fit == "letterbox" else max(ratios) / spec.crop
        size = max(round(width * factor), 1), max(round(height * factor), 1)
    left, top = (spec.width - size[0]) // 2, (spec.height - size[1]) // 2
    planes = [Image.new("F", (spec.width, spec.height), spec.fill) for _ in range(3)]
    for channel, canvas in enumerate(planes):
        plane = Image.fromarray(np.ascontiguousarray(pixels[..., channel])).resize(size, Image.Resampling.BILINEAR)
        canvas.paste(plane, (left, top))
    array = np.stack([np.asarray(plane) for plane in planes])
    if spec.mean:
        array = (array - np.array(spec.mean, np.float32)[:, None, None]) / np.array(spec.std, np.float32)[:, None, None]
    batched = array[None] if spec.layout == "NCHW" else array
    return FittedImage(batched, (size[0] / width, size[1] / height), (left, top), (width, height))


def shrunk_to(pixels: Array, room: Sequence[int], spec: ImageSpec) -> FittedImage:
    """It keeps its size, unless that is above this height or width."""
    factor = min(1, room[0] / pixels.shape[0], room[1] / pixels.shape[1])
    height, width = (max(round(size * factor), 1) for size in pixels.shape[:2])
    return fit_photo(pixels, replace(spec, height=height, width=width, fit="stretch"))


def within(pixels: Array, room: Sequence[int]) -> FittedImage:
    """As a file with `any_photo` takes it: uint8 [height, width, 3]."""
    fitted = shrunk_to(pixels, room, ImageSpec(room[0], room[1], layout="CHW"))
    return replace(fitted, array=np.ascontiguousarray((fitted.array * 255).round().astype(np.uint8).transpose(1, 2, 0)))


def image_spec_for(dtype: str, shape: Sequence[Any], path: PathLike, fit: str | None) -> ImageSpec:
    """How to make a photo into an input of `shape`. Where that is open, the photo keeps its size."""
    if not dtype.startswith("float") or len(shape) not in (3, 4) or (isinstance(shape[-3], int) and shape[-3] != 3):
        raise UsageError(f"{path} is an image, but the input is {dtype}{list(shape)}. Save the sample as .npy instead.")
    height, width = shape[-2:]
    if not isinstance(height, int) or not isinstance(width, int):
        height, width = read_photo(path).shape[:2]
    return ImageSpec(height, width, fit or "letterbox", "NCHW"[-len(shape) :])
