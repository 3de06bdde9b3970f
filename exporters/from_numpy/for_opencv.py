"""Hooks for the functions of OpenCV that stand in most pipelines. For uint8 they give its very levels.

Builds of OpenCV differ in their rounding. So each rule for pictures is first tried on noise beside the user's own
OpenCV, and is refused if a level differs.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph._torch.private import untraced
from stillgraph.exporters.from_numpy import pictures
from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, extents, whole
from stillgraph.exporters.from_numpy.libraries import on_data
from stillgraph.exporters.from_numpy.rules.registry import only
from stillgraph.exporters.from_numpy.rules.shapes import padded
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.composing import is_fixed, require_all
from stillgraph.exporters.lowering.vision import suppress

Function = Callable[..., Any]

_BORDERS = {0: "constant", 1: "edge", 2: "symmetric", 3: "wrap", 4: "reflect"}
_TRIED_SIZES = ((61, 83), (29, 131))  # from, and to, where the data decides them


def _picture(src: Any, dst: Any) -> Array:
    """With an axis for its channels."""
    only(dst=(dst, None))
    array = as_array(src)
    if array.ndim not in (2, 3) or not is_fixed(*array.shape[2:]):
        raise Unsupported("OpenCV is followed on pictures of two axes, or with a fixed number of channels.")
    require_all(array.size > 0, "OpenCV gets an empty picture")
    return array if array.ndim == 3 else array.like(array.tensor[..., None])


def _as_opencv_gives(picture: Tensor, like: Array) -> Array:
    return Array(picture[..., 0] if picture.shape[2] == 1 else picture, like.dtype)


@functools.lru_cache(maxsize=256)
def _agrees(theirs: Function, ours: Function, shape: tuple[int, ...], dtype: Any, *settings: Any) -> bool:
    noise = (np.random.default_rng(0).random(shape) * (256 if dtype == np.uint8 else 1)).astype(dtype)
    with oracle.building(), untraced():
        got = ours(torch.from_numpy(noise), *settings).numpy()
    want = np.atleast_3d(theirs(noise, *settings))
    return got.shape == want.shape and np.allclose(got, want, rtol=0, atol=0 if dtype == np.uint8 else 2e-5)


def _require_agreement(theirs: Function, ours: Function, shape: tuple[int, ...], dtype: Any, *settings: Any) -> None:
    if dtype not in (np.uint8, np.float32, np.float64):
        raise Unsupported(f"This function of OpenCV's is followed on uint8 and floats, and gets {dtype}.")
    if not _agrees(theirs, ours, shape, dtype, *settings):
        raise Unsupported("This build of OpenCV rounds otherwise here than the export would.")


def _resized_by_opencv(picture: Any, size: Any, factors: Any, interpolation: int) -> Any:
    resize = getattr(sys.modules["cv2"].resize, "__wrapped__", sys.modules["cv2"].resize)
    return resize(picture, None if factors else size[::-1], None, *(factors or (0, 0))[::-1], interpolation)


@on_data("cv2.resize")
def resize(
    original: Function, src: Any, dsize: Any, dst: Any = None, fx: Any = 0, fy: Any = 0, interpolation: int = 1
) -> Array:
    """`INTER_NEAREST`, `INTER_LINEAR`, and for fixed sizes `INTER_AREA`."""
    picture, factors = _picture(src, dst), None
    size = () if dsize is None else tuple(extents(dsize)[::-1])
    if not size or (is_fixed(*size) and 0 in size):
        factors = float(fy), float(fx)
        size = tuple(round(extent * factor) for extent, factor in zip(picture.shape, factors, strict=False))
    require_all((size[0] > 0) & (size[1] > 0), "the size to resize to is empty")
    are_fixed = is_fixed(*picture.shape, *size)
    only(interpolation=(interpolation, 1, 0, *[3] * are_fixed))
    if are_fixed:
        tried = picture.shape, size
    else:
        pictures.require_no_halving(picture.tensor, size, factors, interpolation)
        scaled = factors and tuple(round(n * factor) for n, factor in zip(_TRIED_SIZES[0], factors, strict=True))
        tried = (*_TRIED_SIZES[0], picture.shape[2]), scaled or _TRIED_SIZES[1]
    _require_agreement(_resized_by_opencv, pictures.resized, tried[0], picture.dtype, tried[1], factors, interpolation)
    return _as_opencv_gives(pictures.resized(picture.tensor, size, factors, interpolation), picture)


def _converted(picture: Tensor, code: int) -> Tensor:
    opencv = sys.modules["cv2"]
    for name, (channels, conversion) in pictures.CONVERSIONS.items():
        if getattr(opencv, f"COLOR_{name}") == code:
            if picture.shape[2] not in channels:
                raise ValueError("cvtColor gets a wrong number of channels")
            return conversion(picture)
    raise Unsupported(f"cv2.cvtColor is followed for {', '.join(pictures.CONVERSIONS)} and their like.")


@on_data("cv2.cvtColor")
def cvt_color(original: Function, src: Any, code: int, dst: Any = None) -> Array:
    """Between RGB, BGR, their forms with alpha and grey, and for uint8 to HSV and YCrCb."""
    picture = _picture(src, dst)
    result = _converted(picture.tensor, code)
    _require_agreement(original, _converted, (*_TRIED_SIZES[0], picture.shape[2]), picture.dtype, code)
    return _as_opencv_gives(result, picture)


@on_data("cv2.copyMakeBorder")
def copy_make_border(
    original: Function,
    src: Any,
    top: Any,
    bottom: Any,
    left: Any,
    right: Any,
    borderType: int,
    dst: Any = None,
    value: Any = None,
) -> Array:
    """All five kinds of border."""
    only(borderType=(borderType, *_BORDERS))
    picture = _picture(src, dst)
    dot = np.zeros((1, 1, picture.shape[2]), picture.dtype)
    colour = original(dot, 1, 0, 0, 0, 0, None, value)[0].reshape(-1)  # as OpenCV rounds and repeats it
    if colour.dtype != picture.dtype:
        raise Unsupported(f"OpenCV makes another dtype of {picture.dtype}.")
    fill = colour[0].item() if len(set(colour)) == 1 else as_array(colour).tensor
    widths = [(whole(top), whole(bottom)), (whole(left), whole(right)), (0, 0)]
    return _as_opencv_gives(padded(picture, widths, _BORDERS[borderType], fill).tensor, picture)


def _largest_overlap_kept(threshold: float) -> float:
    """OpenCV rounds `1 - overlap` to float32, takes that from 1, and compares it with the threshold as a float32."""
    kept, dropped = -1.0, 2.0
    while kept < (middle := (kept + dropped) / 2) < dropped:
        is_kept = np.float32(1) - np.float32(1 - middle) <= np.float32(threshold)
        kept, dropped = (middle, dropped) if is_kept else (kept, middle)
    return kept


@on_data("cv2.dnn.NMSBoxes")
def nms_boxes(
    original: Function, bboxes: Any, scores: Any, score_threshold: Any, nms_threshold: Any, eta: Any = 1, top_k: int = 0
) -> Any:
    """Static NMS, with `eta=1`."""
    only(eta=(eta, 1, 1.0))
    boxes, ranks = as_array(bboxes, np.float64).tensor.reshape(-1, 4), as_array(scores, np.float32).tensor.flatten()
    require_all(boxes.shape[0] == ranks.shape[0], "NMSBoxes gets different numbers of boxes and scores")
    if score_threshold < 0 or nms_threshold < 0:
        raise ValueError("a threshold of NMSBoxes is negative")
    places = (ranks > as_array(score_threshold, np.float32).tensor).nonzero()[:, 0]
    places = places[ranks[places].argsort(descending=True, stable=True)[:top_k]] if top_k > 0 else places
    starts, sides = boxes[places, :2], boxes[places, 2:]
    # OpenCV takes two boxes without area for equal.
    is_sound = (sides >= 0).all() & boxes[places].isfinite().all() & ((sides.prod(1) <= 1e-15).sum() < 2)
    require_all(is_sound, "a box has a negative side or is not finite, or two have no area", "range")
    threshold = _largest_overlap_kept(float(numbers.plain(nms_threshold)))
    kept = places[on_nodes(suppress, torch.cat([starts, starts + sides], 1), ranks[places], threshold)]
    return Array(kept.int()) if places.shape[0] > 0 else ()
