"""Replays eager with its near decisions made the other way.

Values are never changed; only what a comparison, top-k, arg-max, rounding or NMS sees of them is.
Whatever a replay gives is an answer that rounding alone could have led to.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from stillgraph.exporters._capture.frames import current_site, model_frames
from stillgraph.exporters._torch_private import Operator, TorchDispatchMode, schema
from stillgraph.rewrites._kernels import greedy_nms

# A margin is a share of the values' magnitude. Each pair of replays pushes opposite ways.
MARGINS = (1e-6, 1e-6, 1e-5, 1e-5, 1e-5, 1e-4)
_OVERLAP_FACTOR = 10  # an overlap is a ratio of differences, and so less exact than a coordinate

_COMPARISONS = {"gt", "ge", "lt", "le"}
_ROUNDINGS = {"floor", "ceil", "round", "trunc"}
_RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min"}
_SHIFT_NOTE = "batched_nms, whose coordinate shift lets classes meet; the file compares classes, as documented"


def _is_rounded(x: Tensor) -> Tensor:
    """Values with few bits, such as 0, 0.5 or 17, come from exact arithmetic in every runtime."""
    mantissa = torch.frexp(x.double() if x.dtype == torch.float64 else x.float()).mantissa * (
        1 << 11 if x.itemsize > 2 else 1 << 6
    )
    return (mantissa != mantissa.round()) & x.isfinite()


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


class NearDecisions(TorchDispatchMode):
    def __init__(self, margin: float, seed: int, sign: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._margin, self._seed, self._sign = margin, seed, sign
        self._calls = 0
        self.flipped: dict[str, None] = {}

    def _noise(self, x: Tensor, ends_only: bool) -> Tensor:
        self._calls += 1
        uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(self._seed << 20 | self._calls)) * 2 - 1
        return (uniform.sign() if ends_only else uniform).to(x.device) * (self._sign * self._margin)

    def _nudged(self, x: Tensor, scale: float | Tensor) -> Tensor:
        return torch.where(_is_rounded(x), x + self._noise(x, ends_only=True) * scale, x).to(x.dtype)

    def _note(self, what: str, plain: Tensor, nudged: Tensor) -> None:
        if plain.shape != nudged.shape or not torch.equal(plain.nan_to_num(), nudged.nan_to_num()):
            site = current_site()
            self.flipped[f"{what} at {os.path.basename(site.file)}:{site.line}"] = None

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), schema(func).name.rpartition("::")[2]
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel() or schema(func).is_mutable:
            return result
        if name == "nms":
            return self._suppress(result, *args)
        if name in _RANKINGS and (isinstance(result, tuple) or name.startswith("arg")):
            return self._rank(name, func, result, args, kwargs)
        if name in _COMPARISONS or name in _ROUNDINGS or (name == "_to_copy" and not result.is_floating_point()):
            is_near_zero = name not in _COMPARISONS or isinstance(args[1], Tensor) or abs(args[1]) < 0.01 * _largest(x)
            nudged = func(self._nudged(x, _largest(x) if is_near_zero else abs(args[1])), *args[1:], **kwargs)
            self._note("a comparison" if name in _COMPARISONS else "a rounding", result, nudged)
            return nudged
        if name == "_local_scalar_dense":  # Python may compare or round it
            self._note("a number", x, nudged := self._nudged(x, _largest(x)))
            return nudged.item()
        return result

    def _keys(self, x: Tensor, ties_are_ordered: bool) -> Tensor:
        noise = self._noise(x, ends_only=False) * (x.abs().nan_to_num(0, 0, 0) + 0.1 * _largest(x))
        return x.double() + (torch.where(_is_rounded(x), noise, 0) if ties_are_ordered else noise)

    def _rank(self, name: str, func: Operator, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0]
        is_free = name == "topk" or (name == "sort" and not kwargs.get("stable"))
        if name == "topk" and not (args[4] if len(args) > 4 else kwargs.get("sorted", True)):
            args, kwargs = args[:4], kwargs | {"sorted": True}  # torch leaves the order open, and files sort
        nudged = func(self._keys(x, ties_are_ordered=not is_free), *args[1:], **kwargs)
        if not isinstance(result, tuple):
            self._note(name, result, nudged)
            return nudged
        places = nudged[1]
        self._note(name if is_free else f"{name}'s index", result[1], places)
        position = 2 if name == "topk" else 1
        axis = args[position] if len(args) > position else kwargs.get("dim", -1)
        return x.gather(axis, places if places.dim() == x.dim() else places.unsqueeze(axis)).view(places.shape), places

    def _suppress(self, result: Tensor, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        groups = None
        for frame in model_frames():
            if frame.f_code.co_name == "_batched_nms_coordinate_trick":
                boxes, groups = frame.f_locals["boxes"], frame.f_locals["idxs"].cpu()
        boxes, scores = boxes.cpu(), scores.cpu()
        if groups is not None and boxes.min() < 0:
            by_class = greedy_nms(boxes, scores, groups, threshold=threshold)
            if not torch.equal(by_class, result.cpu()):
                self.flipped = {_SHIFT_NOTE: None, **self.flipped}
        if _is_rounded(boxes).any():
            threshold += _OVERLAP_FACTOR * float(self._noise(scores[0], ends_only=True))
        keep = greedy_nms(boxes, self._keys(scores, ties_are_ordered=True), groups, threshold=threshold).to(
            result.device
        )
        self._note("NMS", result, keep)
        return keep
