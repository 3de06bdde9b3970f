"""Fourier transforms, as products with their matrices; `stft` and `istft`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stillgraph._base.refusals import Unsupported
from stillgraph._torch import releases
from stillgraph.exporters.lowering.complex_numbers import Parts, finite, parts_of, product
from stillgraph.exporters.lowering.composing import is_fixed, most, places, require_all
from stillgraph.exporters.lowering.registry import composes_complex

_LONGEST_WHOLE = 512  # a longer transform is split in two, where its length has factors
_LONGEST_UNSPLIT = 4096
_LONGEST_FILTER = 1024


def _roots(rows: Any, columns: Any, length: Any, like: Tensor) -> Parts:
    """exp(-2 pi i row column / length), with exact zeros: the sign of one decides an angle."""
    steps = places(rows, like)[:, None] * places(columns, like) % torch.sym_max(length, 1)
    angles = steps.to(torch.float64 if is_fixed(rows, columns, length) else like.dtype) * (-2 * math.pi) / length
    cosines = torch.where((4 * steps == length) | (4 * steps == 3 * length), 0, angles.cos())
    sines = torch.where((steps == 0) | (2 * steps == length), 0, angles.sin())
    return Parts(cosines.to(like.dtype), sines.to(like.dtype))


def _forward(x: Tensor | Parts, bins: Any) -> Parts:
    """The first bins of the transform along the last axis."""
    like = x.real if isinstance(x, Parts) else x
    length = like.shape[-1]
    if is_fixed(length) and length > _LONGEST_WHOLE:
        rows = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
        if rows > 1:
            return _in_two_steps(x, rows, length // rows).each(lambda part: part[..., :bins])
    if most(length) > _LONGEST_UNSPLIT:
        raise Unsupported(
            f"A transform of more than {_LONGEST_UNSPLIT:,} points needs a fixed length with smaller prime factors.",
            "Give it such a length with `n`.",
        )
    roots = _roots(length, bins, length, like)
    return product(x, roots, torch.matmul) if isinstance(x, Parts) else roots.each(x.matmul)


def _in_two_steps(x: Tensor | Parts, rows: int, columns: int) -> Parts:
    """Cooley and Tukey's split."""
    table = _each(x, lambda part: part.unflatten(-1, (rows, columns)).mT)
    first = _forward(table, rows)
    turned = product(first, _roots(columns, rows, rows * columns, first.real))
    return _forward(turned.each(lambda part: part.mT), columns).each(lambda part: part.mT.flatten(-2))


def _each(x: Any, function: Any) -> Any:
    return x.each(function) if isinstance(x, Parts) else function(x)


def _with_length(x: Any, length: Any) -> Any:
    return _each(x, lambda part: F.pad(part, (0, length - part.shape[-1])))


def _from_half(x: Parts, length: Any) -> Tensor:
    """The transform of a spectrum whose other half mirrors this one, which is real."""
    bins = length // 2 + 1
    x = _with_length(x, bins)
    if is_fixed(length) and length > _LONGEST_WHOLE:
        rest = x.each(lambda part: part[..., 1 : length - bins + 1].flip(-1)).conj()
        whole = Parts(torch.cat([x.real, rest.real], -1), torch.cat([x.imag, rest.imag], -1))
        result: Tensor = _forward(whole, length).real
        return result
    index = places(bins, x.real)[:, None]
    roots = _roots(bins, length, length, x.real).each(
        lambda part: part * (2 - (index * 2 % length == 0).to(part.dtype))
    )
    return x.real @ roots.real - x.imag @ roots.imag


def _require_signals(x: Tensor) -> None:
    needed = x.shape[-1] if releases.transforms_empty_batches() else x.numel()
    require_all(needed > 0, "a transform of an empty tensor", "range")


def _along(x: Any, dim: int, length: Any, form: str, is_inverse: bool, norm: str | None) -> Any:
    """`form` is "whole", "to half" or "from half"."""
    x = _each(
        x, lambda part: (part if part.is_floating_point() else part.to(torch.get_default_dtype())).movedim(dim, -1)
    )
    own = parts_of(x).real.shape[-1]
    if length is None or (type(length) is int and length == -1):
        length = 2 * (own - 1) if form == "from half" else own
    require_all(length > 0, "a transform of no points")
    _require_signals(parts_of(x).real)
    x = x.conj() if is_inverse and isinstance(x, Parts) else x
    if form == "from half":
        result: Any = _from_half(finite(parts_of(x)), length)
    else:
        result = finite(_forward(_with_length(x, length), length // 2 + 1 if form == "to half" else length))
        result = Parts(result.real, 0 - result.imag) if is_inverse else result
    exponent = 0.5 if norm == "ortho" else int((norm == "forward") != is_inverse)
    return _each(result, lambda part: (part / length**exponent if exponent else part).movedim(-1, dim))


def _one_axis(form: str, is_inverse: bool, x: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    return _along(x, dim, n, form, is_inverse, norm)


def _many_axes(form: str, is_inverse: bool, x: Any, s: Any, dim: Sequence[int] | None, norm: str | None) -> Any:
    rank = parts_of(x).real.dim()
    dims = range(rank - len(s) if s else 0, rank) if dim is None else dim
    if not dims:
        return parts_of(x)
    *others, last = zip(dims, s or [None] * len(dims), strict=True)
    steps = [(*last, form), *((*other, "whole") for other in others)]
    for axis, length, own in steps[::-1] if form == "from half" else steps:
        x = _along(x, axis, length, own, is_inverse, norm)
    return x


for _name, _settings in {
    "fft": ("whole", False),
    "ifft": ("whole", True),
    "rfft": ("to half", False),
    "ihfft": ("to half", True),
    "hfft": ("from half", False),
    "irfft": ("from half", True),
}.items():
    composes_complex(f"fft_{_name}")(functools.partial(_one_axis, *_settings))
    composes_complex(f"fft_{_name}2 fft_{_name}n")(functools.partial(_many_axes, *_settings))


def _centred(window: Any, length: int, n_fft: int, like: Tensor) -> Any:
    before = (n_fft - length) // 2
    given = torch.ones(length, dtype=like.dtype, device=like.device) if window is None else window
    return _each(given, lambda part: F.pad(part, (before, n_fft - length - before)))


@composes_complex("stft")
def stft(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = False,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    hop, is_complex = hop_length or n_fft // 4, isinstance(x, Parts) or isinstance(window, Parts)
    if center:
        x = _each(x, lambda part: F.pad(part[..., None, :], [n_fft // 2] * 2, pad_mode)[..., 0, :])
    like = parts_of(x).real
    _require_signals(like)
    window = _centred(window, win_length or n_fft, n_fft, like)
    bins = n_fft // 2 + 1 if (not is_complex if onesided is None else onesided) else n_fft
    if is_complex or n_fft > _LONGEST_FILTER:
        frames = _each(x, lambda part: part.unfold(-1, n_fft, hop))
        result = _forward(product(frames, window) if is_complex else frames * window, bins).each(lambda part: part.mT)
    else:
        filters = _roots(bins, n_fft, n_fft, like).each(lambda part: (part * window)[:, None])
        result = filters.each(lambda part: F.conv1d(x[..., None, :], part, stride=hop))
    result = finite(result).each(lambda part: part * n_fft**-0.5 if normalized else part)
    wants_complex = is_complex if return_complex is None else return_complex
    return result if wants_complex else torch.stack([result.real, result.imag], -1)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Adds up [..., frames, samples], each frame one hop after the last."""
    *_, count, width = frames.shape
    pieces = -(-width // hop)
    blocks = F.pad(frames, (0, pieces * hop - width)).unflatten(-1, (pieces, hop))
    shifted = (F.pad(blocks[..., piece, :], (0, 0, piece, pieces - 1 - piece)) for piece in range(pieces))
    return functools.reduce(torch.add, shifted).flatten(-2)[..., : width + hop * (count - 1)]


@composes_complex("istft")
def istft(
    x: Parts,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    hop, norm = hop_length or n_fft // 4, "ortho" if normalized else None
    require_all(x.real.numel() > 0, "istft of no frames")
    window = _centred(window, win_length or n_fft, n_fft, x.real)
    frames = _along(x.each(lambda part: part.mT), -1, n_fft, "whole" if return_complex else "from half", True, norm)
    frames = product(frames, window) if return_complex else frames * window
    squares = window.length() ** 2 if isinstance(window, Parts) else window * window
    envelope = _overlapped(squares.expand(x.real.shape[-1], n_fft), hop)
    start = n_fft // 2 if center else 0
    end = envelope.shape[0] - start if length is None else start + length
    require_all(envelope[start:end] >= 1e-11, "the windows do not cover the signal")
    require_all(envelope[start:end].shape[0] > 0, "istft gives no samples")
    result = _each(frames, lambda part: (_overlapped(part, hop) / envelope)[..., start:end])
    return result if length is None else _with_length(result, length)
