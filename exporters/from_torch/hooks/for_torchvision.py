"""Hooks for the few functions of torchvision that operator rules do not serve well."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillgraph._torch.private import BOX_DECODER
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.from_torch.dispatch.tracer import on_nodes
from stillgraph.exporters.from_torch.hooks.registry import hook
from stillgraph.exporters.lowering.extremes import require_finite
from stillgraph.exporters.lowering.oracle import require
from stillgraph.exporters.lowering.vision import suppress
from stillgraph.rewrites.ir import ops

Function = Callable[..., Any]

_IMAGE_SIDES = "image sides"


@hook("torchvision.ops.nms")
def nms(original: Function, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    """Static NMS."""
    return on_nodes(suppress, boxes, scores, iou_threshold)


@hook("torchvision.ops.batched_nms")
def batched_nms(original: Function, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """Static NMS by class, with the shift of coordinates that torchvision uses on the CPU."""
    return on_nodes(suppress, boxes, scores, iou_threshold, idxs)


@hook(BOX_DECODER)
def decode_boxes(original: Function, coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Any:
    """Spares a branch on there being no boxes."""
    anchors = torch.cat(list(boxes))
    if not isinstance(anchors.shape[0], torch.SymInt) or rel_codes.dim() != 2:
        return original(coder, rel_codes, boxes)
    return coder.decode_single(rel_codes, anchors).unflatten(1, (-1, 4))


def _blend(source: Tensor, taps: int, weight: Callable[[Tensor], Tensor], length: int) -> Tensor:
    """A matrix [..., length] that reads a row of `length` samples at the positions `source`."""
    columns, base = torch.arange(length, device=source.device), source.floor()
    matrix = source.new_zeros(())
    for offset in range(1 - taps // 2, 1 + taps // 2):
        index = (base + offset).clamp(0, length - 1)
        matrix = matrix + weight((source - base - offset).abs())[..., None] * (index[..., None] == columns)
    return matrix


def _source(pixels: Tensor, length: int, extent: Tensor) -> Tensor:
    return torch.full_like(extent, length) / extent * (pixels + 0.5) - 0.5


@hook("torchvision.models.detection.roi_heads.paste_masks_in_image")
def paste_masks(original: Function, masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1) -> Any:
    """Resizes each mask to its box by two products with interpolation matrices."""
    from torchvision.models.detection.roi_heads import expand_boxes, expand_masks

    on_nodes(require_finite, masks, "a mask")  # a product would spread it over the whole image
    masks, scale = expand_masks(masks, padding)
    corners = expand_boxes(boxes, scale).long()
    matrices = []
    for axis, (low, high) in enumerate([(corners[:, 1:2], corners[:, 3:4]), (corners[:, 0:1], corners[:, 2:3])]):
        side, length = img_shape[axis], masks.shape[2 + axis]
        _require_overlap(low, high, side)
        pixels = torch.arange(side, device=masks.device)
        source = _source((pixels - low).float(), length, (high - low + 1).clamp(min=1).float())
        distance = source.clamp(0, length - 1)[..., None] - torch.arange(length, device=masks.device)
        inside = (pixels >= low) & (pixels <= high)
        matrices.append(((1 - distance.abs()).relu() * inside[..., None]).to(masks.dtype))
    return (matrices[0] @ masks[:, 0] @ matrices[1].transpose(1, 2))[:, None]


def _require_overlap(low: Tensor, high: Tensor, side: int) -> None:
    """Far outside the image, eager's slice bounds turn negative and wrap round."""
    fits = (high >= -1) & (low <= side) & (high >= low - 1)
    on_nodes(require, fits.all(), "a box lies outside the image, or is inverted")


def _cubic(distance: Tensor) -> Tensor:
    a = -0.75
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance <= 1, near, far)


@hook("torchvision.models.detection.roi_heads.RoIHeads.forward")
def roi_heads(
    original: Function, heads: Any, features: Any, proposals: Any, image_shapes: Any, targets: Any = None
) -> Any:
    """Tells the keypoint decoding how large a box can be."""
    notes = entries.notes()
    notes[_IMAGE_SIDES] = max(shape[0] for shape in image_shapes), max(shape[1] for shape in image_shapes)
    try:
        return original(heads, features, proposals, image_shapes, targets)
    finally:
        notes.pop(_IMAGE_SIDES, None)


def _pixel_grid(extents: Tensor, side: int | None) -> Tensor:
    """Enough pixels for the largest box. Outside a detector, that is a size which needs a capacity."""
    if side is None:
        return torch.arange(torch.cat([extents.new_ones(1), extents]).max().long().item(), device=extents.device)
    on_nodes(require, (extents <= side).all(), "a box is larger than the image")
    return torch.arange(side, device=extents.device)


@hook("torchvision.models.detection.roi_heads.heatmaps_to_keypoints")
def heatmaps_to_keypoints(original: Function, maps: Tensor, rois: Tensor) -> Any:
    """Finds each peak of the bicubic resize by two products, one keypoint at a time, to bound the memory."""
    on_nodes(require_finite, maps, "a heatmap")
    extents = [(rois[:, 3] - rois[:, 1]).clamp(min=1), (rois[:, 2] - rois[:, 0]).clamp(min=1)]
    sides, matrices = entries.notes().get(_IMAGE_SIDES, (None, None)), []
    for extent, length, limit in zip(extents, maps.shape[2:], sides, strict=True):
        pixels = _pixel_grid(extent.ceil(), limit)
        # Past the box, the last pixel is repeated: the first of equal peaks is the one that counts.
        pixels = torch.minimum(pixels.float(), extent.ceil()[:, None] - 1)
        matrices.append(_blend(_source(pixels, length, extent.ceil()[:, None]), 4, _cubic, length))
    rows, columns = matrices[0][:, None], matrices[1].transpose(1, 2)[:, None]
    peaks = []
    for chunk in maps.split(1, dim=1):
        tall = rows @ chunk
        y = on_nodes(ops.reduce, tall @ columns, "max", [3]).argmax(dim=2)
        best_row = tall.gather(2, y[..., None, None].expand(-1, -1, 1, tall.shape[3])) @ columns
        peaks.append((y, *best_row[:, :, 0].max(dim=2)))
    y, scores, x = (torch.cat(column, dim=1) for column in zip(*peaks, strict=True))
    ys, xs = (
        (index.float() + 0.5) * (extent / extent.ceil())[:, None] + rois[:, axis, None]
        for index, extent, axis in zip((y, x), extents, (1, 0), strict=True)
    )
    return torch.stack([xs, ys, torch.ones_like(xs)], dim=2), scores.float()
