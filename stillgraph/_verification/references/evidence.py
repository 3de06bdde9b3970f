"""Replays eager with its near decisions made the other way.

Values are never changed; only what a comparison, top-k, arg-max, rounding or NMS sees of them is.
Whatever a replay gives is an answer that rounding alone could have led to.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph._python.origins import current_line, model_frames
from stillgraph._sources.cases import ALL_TIED, FLOAT16_MARGINS
from stillgraph._torch import factorising
from stillgraph._torch.private import (
    CONVERT,
    FACTORISATIONS,
    READ_SCALAR,
    SHIFTING_NMS,
    Operator,
    TorchDispatchMode,
    named_arguments,
    pytree,
    schema,
)
from stillgraph._verification.compare.magnitudes import Kinds
from stillgraph.rewrites.ir.primitives.dynamic import greedy_nms

_FEW_SCORES = 16
_OVERLAP_FACTOR = 10  # an overlap is a ratio of differences, and so less exact than a coordinate

_COMPARISONS = {"gt", "ge", "lt", "le"}
_ROUNDINGS = {"floor", "ceil", "round", "trunc"}
_RANKINGS = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian"}
_NEGLIGIBLE = 0.01
_OPEN_ON_TIES = {"topk", "sort", "kthvalue", "median", "nanmedian"}
_ADDING_UP = {"convolution", "mm", "addmm", "bmm", "baddbmm", "mv", "dot", "sum", "mean"}
# Not what moves or chooses entries, nor a single addition or product: all runtimes agree on those to the bit.
_ROUNDS = re.compile(
    r"convolution|mm$|^(mv|dot|(nan|cum)?sum|(nan)?mean|var|std|prod|div|rsqrt|pow|exp|log|log1p|log2|log10|sin|cos)$"
    r"|^(tanh|sigmoid|erf|gelu|silu|softplus|lerp)$|softmax|norm$|avg_pool|linear\dd|bicubic|sampler|roi_align|dist|_fft|attention"
)
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_HALVES = (torch.float16, torch.bfloat16)


def _is_rounded(x: Tensor, may_be_half: bool = False) -> Tensor:
    """Values with few bits, such as 0, 0.5 or 17, come from exact arithmetic in every runtime."""
    mantissa = torch.frexp(x.double() if x.dtype == torch.float64 else x.float()).mantissa * (
        1 << 11 if x.itemsize > 2 and not may_be_half else 1 << 6
    )
    return (mantissa != mantissa.round()) & x.isfinite()


def _magnitudes(x: Tensor) -> Tensor:
    """For each entry, the size of its kind. One that is alone near zero may be what larger terms left."""
    values = np.atleast_1d(x.detach().cpu().double().numpy())
    kinds = Kinds(values)
    return torch.from_numpy(np.maximum(kinds.of(values), min(kinds.largest, 1.0))).view(x.shape).to(x.device)


def _scale_beside(threshold: float, x: Tensor) -> Tensor:
    """The size of the threshold, but an entry's own magnitude where the threshold is nothing beside it."""
    if threshold >= _NEGLIGIBLE * float(x.abs().max().clamp(min=1)):  # no magnitude is larger than that
        return torch.full_like(x, threshold, dtype=torch.float64)
    magnitudes = _magnitudes(x)
    return torch.where(threshold < _NEGLIGIBLE * magnitudes, magnitudes, threshold)


def place_of(what: str) -> str:
    return f"{what} at {current_line().short}"


def _short_name(func: Operator) -> str:
    return str(schema(func).name.rpartition("::")[2])


def _is_open_on_ties(name: str, result: Any, kwargs: dict[str, Any]) -> bool:
    return name in _OPEN_ON_TIES and isinstance(result, tuple) and not kwargs.get("stable")


def _taken(x: Tensor, places: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return x.gather(axis, places if places.dim() == x.dim() else places.unsqueeze(axis)).view(places.shape), places


class LowerIndexFirst(TorchDispatchMode):
    """Decides the ties that torch leaves open as ONNX does. Also notes which other replays have any work."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flipped: dict[str, None] = {}
        self.saw_half = self.saw_factors = False

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), _short_name(func)
        self.saw_factors |= name in FACTORISATIONS
        self.saw_half |= isinstance(result, Tensor) and result.dtype in _HALVES
        if not _is_open_on_ties(name, result, kwargs) or schema(func).is_mutable or args[0].numel() < 2:
            return result
        x, given = args[0], named_arguments(func, args, kwargs)
        axis, is_falling = given["dim"], bool(given.get("descending") or given.get("largest"))
        # Ranks are keys without ties, in the stable order.
        ranks = x.argsort(dim=axis, descending=is_falling, stable=True).argsort(dim=axis).double()
        ranks = -ranks if is_falling else ranks
        keys = torch.where(x.isnan(), torch.nan, ranks) if "median" in name else ranks
        places = (keys.topk(given["k"], axis, is_falling) if name == "topk" else func(keys, *args[1:], **kwargs))[1]
        if not torch.equal(places, result[1]):
            self.flipped[place_of(name)] = None
            if x.is_floating_point() and x.shape[axis] > _FEW_SCORES and bool((x == x.flatten()[0]).all()):
                self.flipped[ALL_TIED] = None
        return _taken(x, places, axis)


class Float16Rounding(LowerIndexFirst):
    """Rounds what each operator computes to float16's digits. It keeps the range, so it excuses no overflow."""

    @staticmethod
    def rounded(x: Tensor) -> Tensor:
        near = x.half().to(x.dtype)
        return torch.where(near.isfinite(), near, x)

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_new = isinstance(result, Tensor) and result.is_floating_point() and not schema(func).returns[0].alias_info
        is_shift = any(frame.f_code.co_name == SHIFTING_NMS for frame in model_frames())  # no file shifts in float16
        return result.copy_(self.rounded(result)) if is_new and not is_shift else result


class OtherVectors(TorchDispatchMode):
    """Gives singular vectors and eigenvectors the file's signs and basis, where those are as right as eager's."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flipped: dict[str, None] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), _short_name(func)
        if name not in FACTORISATIONS or args[0].is_complex() or schema(func).is_mutable:
            return result
        if not all(part.numel() for part in result) or min(args[0].shape[-2:]) > factorising.MOST_ROTATED:
            return result
        other = _other_factors(result, args[0], named_arguments(func, args, kwargs or {}))
        (left, values, right), (own_left, _, own_right) = map(_as_product, (result, other))
        slack = factorising.ROUNDINGS * 4 * torch.finfo(values.dtype).eps
        products = [(a * values[..., None, :]) @ b for a, b in ((left, right), (own_left, own_right))]
        is_same = (products[0] - products[1]).abs().max() <= slack * values.abs().max()
        grams = (own_left.mT @ own_left, own_right @ own_right.mT)
        if is_same and all(
            (gram - torch.eye(gram.shape[-1], device=gram.device)).abs().max() <= slack for gram in grams
        ):
            self.flipped[place_of(FACTORISATIONS[name])] = None
            for part, own in zip(result, other, strict=True):
                part.copy_(own)
        return result


def _other_factors(result: tuple[Tensor, ...], x: Tensor, given: dict[str, Any]) -> tuple[Tensor, ...]:
    """With eager's own values."""
    if len(result) == 2:
        return result[0], factorising.eigh(factorising.mirrored(x, given["UPLO"].upper() == "U"))[1]
    is_tall = x.shape[-2] >= x.shape[-1]
    left, _, right, _ = factorising.svd(x if is_tall else x.mT, given["full_matrices"])
    return (left, result[1], right.mT) if is_tall else (right, result[1], left.mT)


def _as_product(factors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = (factors[1], factors[0], factors[1].mT) if len(factors) == 2 else factors
    return left[..., : values.shape[-1]], values, right[..., : values.shape[-1], :]


class RoundingNoise(TorchDispatchMode):
    """Moves values by their last bit: those of sums and products, or with `halves` all that have 16 bits."""

    def __init__(self, seed: int, halves: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator, self._halves = torch.Generator().manual_seed(seed), halves

    def moved(self, x: Tensor) -> Tensor:
        signs = torch.randint(2, x.shape, generator=self._generator).to(x.device) * 2 - 1
        return (x * (1 + torch.finfo(x.dtype).eps * signs)).to(x.dtype)

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or not result.is_floating_point() or schema(func).returns[0].alias_info:
            return result
        if self._halves:
            return result.copy_(self.moved(result)) if result.dtype in _HALVES else result
        is_sum = _short_name(func) in _ADDING_UP
        return result.copy_(torch.where(_is_rounded(result), self.moved(result), result)) if is_sum else result


class OtherRounding(RoundingNoise):
    """Rounds as another runtime might: each result is computed in float64, and with a seed moved by its last bit."""

    def __init__(self, seed: int | None) -> None:
        super().__init__(seed or 0)
        self._is_noisy = seed is not None

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), _short_name(func).rstrip("_")
        first = result[0] if isinstance(result, tuple) and name.endswith("norm") else result
        if not _ROUNDS.search(name) or not isinstance(first, Tensor) or first.dtype not in _WIDER or not first.numel():
            return result
        if not self._is_noisy:
            if not schema(func).is_mutable:
                with contextlib.suppress(RuntimeError):  # it has no kernel for float64
                    wide = func(*pytree.tree_map_only(Tensor, _widened, args), **(kwargs or {}))
                    first.copy_(wide if first is result else wide[0])
        elif first.is_complex():  # each term of a transform is rounded at the size of the largest
            parts = torch.view_as_real(first.resolve_conj())
            largest = parts.abs().nan_to_num(0, 0, 0).amax().expand_as(parts)
            first.add_(torch.view_as_complex((self.moved(largest) - largest).contiguous()) * name.startswith("_fft"))
        else:
            first.copy_(torch.where(_is_rounded(first), self.moved(first), first))
        return result


def _widened(x: Tensor) -> Tensor:
    return x.to(_WIDER.get(x.dtype, x.dtype))


class NearDecisions(TorchDispatchMode):
    def __init__(self, margin: float, seed: int, sign: int, has_halves: bool = False) -> None:
        """With `has_halves`, a float32 value may be a 16-bit one that was widened."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._margin, self._seed, self._sign, self._has_halves = margin, seed, sign, has_halves
        self._calls = 0
        self.flipped: dict[str, None] = {}
        self.has_decided = False

    def _noise(self, x: Tensor, ends_only: bool) -> Tensor:
        self._calls += 1
        uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(self._seed << 20 | self._calls)) * 2 - 1
        return (uniform.sign() if ends_only else uniform).to(x.device) * (self._sign * self._margin)

    def _nudged(self, x: Tensor, scale: float | Tensor) -> Tensor:
        moved = x + self._noise(x, ends_only=True) * scale
        return torch.where(_is_rounded(x, self._has_halves), moved, x).to(x.dtype)

    def seen(self, x: Tensor, threshold: float | None = None) -> Tensor:
        """As a comparison with a number of that size sees it, or else a rounding."""
        return self._nudged(x, _magnitudes(x) if threshold is None else _scale_beside(threshold, x))

    def _note(self, what: str, plain: Tensor, nudged: Tensor) -> None:
        self.has_decided = True
        if plain.shape != nudged.shape or not torch.equal(plain.nan_to_num(), nudged.nan_to_num()):
            self.flipped[place_of(what)] = None

    def __torch_dispatch__(self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), _short_name(func)
        x = args[0] if args else None
        if not isinstance(x, Tensor) or not x.numel() or schema(func).is_mutable:
            return result
        if name == "angle" and x.is_complex():
            return self._angle(result, x.imag, x.real)
        if name == "atan2" and x.is_floating_point():
            return self._angle(result, *torch.broadcast_tensors(x, args[1]))
        if not x.is_floating_point():
            is_exact_as_double = _is_open_on_ties(name, result, kwargs) and bool((x.double().abs() < 2**40).all())
            return self._rank(name, func, result, args, kwargs) if is_exact_as_double else result
        if name == "nms":
            return self._suppress(result, *args)
        if name in _RANKINGS and (isinstance(result, tuple) or name.startswith("arg")):
            return self._rank(name, func, result, args, kwargs)
        if name in _COMPARISONS or name in _ROUNDINGS or (func is CONVERT and not result.is_floating_point()):
            has_threshold = name in _COMPARISONS and not isinstance(args[1], Tensor)
            nudged = func(self.seen(x, abs(args[1]) if has_threshold else None), *args[1:], **kwargs)
            self._note("a comparison" if name in _COMPARISONS else "a rounding", result, nudged)
            return nudged
        if func is READ_SCALAR:  # Python may compare or round it
            self._note("a number", x, nudged := self.seen(x))
            return nudged.item()
        return result

    def _angle(self, result: Tensor, across: Tensor, along: Tensor) -> Tensor:
        """Beside the negative axis, rounding decides between pi and minus pi."""
        moved = across + self._noise(across, ends_only=True) * along.abs().amax()
        flipped = torch.where((along < 0) & (across != 0) & (moved.signbit() != across.signbit()), -result, result)
        self._note("an angle", result, flipped)
        return flipped

    def _key_noise(self, x: Tensor, axis: int | None) -> Tensor:
        """The first two replays push neighbours in the order opposite ways, so that one of them swaps any near pair."""
        if self._seed or axis is None or not x.dim():
            return self._noise(x, ends_only=False)
        is_odd = x.argsort(dim=axis, stable=True).argsort(dim=axis) % 2
        return (2.0 * is_odd - 1) * (self._sign * self._margin)

    def keys(self, x: Tensor, ties_are_ordered: bool, sorted_axis: int | None) -> Tensor:
        if not x.is_floating_point():
            return x.double() + self._noise(x, ends_only=False) * (0.25 / self._margin)
        size = x.abs().nan_to_num(0, 0, 0) + 0.1 * _magnitudes(x)
        noise = self._key_noise(x, sorted_axis) * size.clamp(min=0 if ties_are_ordered else 1e-30)
        return x.double() + (torch.where(_is_rounded(x, self._has_halves), noise, 0) if ties_are_ordered else noise)

    def _rank(self, name: str, func: Operator, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, is_free = args[0], _is_open_on_ties(name, result, kwargs)
        if name == "topk" and not named_arguments(func, args, kwargs)["sorted"]:
            args, kwargs = args[:4], kwargs | {"sorted": True}  # torch leaves the order open, and files sort
        sorted_axis = named_arguments(func, args, kwargs)["dim"] if name == "sort" else None
        nudged = func(self.keys(x, not is_free, sorted_axis), *args[1:], **kwargs)
        if not isinstance(result, tuple):
            self._note(name, result, nudged)
            return nudged
        self._note(name if is_free else f"{name}'s index", result[1], nudged[1])
        return _taken(x, nudged[1], named_arguments(func, args, kwargs)["dim"])

    def _suppress(self, result: Tensor, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        groups = None
        for frame in model_frames():
            # Without negative coordinates the shift only keeps classes apart, and its rounding is no part of a file.
            if frame.f_code.co_name == SHIFTING_NMS and frame.f_locals["boxes"].min() >= 0:
                boxes, groups = frame.f_locals["boxes"], frame.f_locals["idxs"].cpu()
        boxes, scores = boxes.cpu(), scores.cpu()
        if _is_rounded(boxes).any():
            threshold += _OVERLAP_FACTOR * float(self._noise(scores[0], ends_only=True))
        elif self._margin in FLOAT16_MARGINS and float(np.float16(threshold)) != threshold:  # the runtime rounds it
            threshold *= 1 + self._sign * FLOAT16_MARGINS[0]
        keys = self.keys(scores, ties_are_ordered=True, sorted_axis=0)
        keep = greedy_nms(boxes, keys, groups, threshold=threshold).to(result.device)
        self._note("NMS", result, keep)
        return keep
