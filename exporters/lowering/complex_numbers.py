"""Arithmetic on complex numbers, by their real and imaginary parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import require_finite
from stillgraph.exporters.lowering.registry import composes_complex

_MOST_MULTIPLIED = 8


@dataclass(frozen=True)
class Parts:
    """Of a tensor, or of a plain number."""

    real: Any
    imag: Any

    def each(self, function: Callable[[Any], Any]) -> Parts:
        return Parts(function(self.real), function(self.imag))

    def conj(self) -> Parts:
        return Parts(self.real, -self.imag)

    def length(self) -> Tensor:
        return torch.hypot(self.real, self.imag)


def parts_of(x: Any) -> Parts:
    if isinstance(x, Parts):
        return x
    return Parts(x, torch.zeros_like(x)) if isinstance(x, Tensor) else Parts(x, 0.0)


def finite(x: Parts) -> Parts:
    require_finite(x.real * 0 + x.imag * 0, "a complex number is NaN or infinite")
    return x


def product(x: Any, other: Any, times: Callable[[Any, Any], Any] = lambda a, b: a * b) -> Parts:
    a, b = parts_of(x), parts_of(other)
    return Parts(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


@composes_complex("add")
def add(x: Any, other: Any, alpha: Any = 1) -> Parts:
    a, b = parts_of(x), parts_of(other) if type(alpha) is int and alpha == 1 else product(other, alpha)
    return Parts(a.real + b.real, a.imag + b.imag)


@composes_complex("sub")
def sub(x: Any, other: Any, alpha: Any = 1) -> Parts:
    return add(x, parts_of(other).each(lambda part: -part), alpha)


@composes_complex("div true_divide")
def div(x: Any, other: Any) -> Parts:
    if not isinstance(other, Parts):
        return finite(parts_of(x).each(lambda part: part / other))
    length = other.length() if isinstance(other.real, Tensor) else abs(complex(other.real, other.imag))
    return finite(product(x, other.conj().each(lambda part: part / length)).each(lambda part: part / length))


@composes_complex("polar")
def polar(abs: Tensor, angle: Tensor) -> Parts:
    return Parts(abs * angle.cos(), abs * angle.sin())


@composes_complex("angle")
def angle_of(x: Parts) -> Tensor:
    return torch.atan2(x.imag, x.real)


@composes_complex("exp")
def exp(x: Parts) -> Parts:
    return finite(polar(x.real.exp(), x.imag))


@composes_complex("log")
def log(x: Parts) -> Parts:
    return Parts(x.length().log(), angle_of(x))


@composes_complex("pow.Tensor_Scalar")
def power(x: Any, exponent: Any) -> Parts:
    x = parts_of(x)
    if isinstance(exponent, Parts):
        return exp(product(log(x), exponent))
    if exponent in range(1, _MOST_MULTIPLIED):
        return finite(functools.reduce(product, [x] * int(exponent)))
    return finite(polar(x.length() ** exponent, angle_of(x) * exponent))


@composes_complex("_to_copy")
def converted(x: Any, dtype: torch.dtype | None = None) -> Any:
    if dtype == torch.bool:
        return x.real.bool() | x.imag.bool()
    if dtype is None or dtype.is_complex:
        return parts_of(x).each(lambda part: part.to(dtype.to_real() if dtype else part.dtype))
    return x.real.to(dtype, copy=True)


@composes_complex("where.self")
def where(condition: Tensor, x: Any, other: Any) -> Parts:
    a, b = parts_of(x), parts_of(other)
    return Parts(torch.where(condition, a.real, b.real), torch.where(condition, a.imag, b.imag))


@composes_complex("masked_fill")
def masked_fill(x: Parts, mask: Tensor, value: Any) -> Parts:
    return Parts(x.real.masked_fill(mask, parts_of(value).real), x.imag.masked_fill(mask, parts_of(value).imag))


@composes_complex("index_put")
def index_put(x: Parts, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Parts:
    put, given = torch.ops.aten.index_put, parts_of(values)
    return Parts(put(x.real, indices, given.real, accumulate), put(x.imag, indices, given.imag, accumulate))


@composes_complex("constant_pad_nd")
def pad(x: Parts, pad: Sequence[int], value: Any = 0) -> Parts:
    fill = parts_of(value)
    return Parts(torch.constant_pad_nd(x.real, pad, fill.real), torch.constant_pad_nd(x.imag, pad, fill.imag))


@composes_complex("copy")
def copy(x: Any, src: Any, non_blocking: bool = False) -> Any:
    given, copied = parts_of(src), torch.ops.aten.copy
    return (
        Parts(copied(x.real, given.real), copied(x.imag, given.imag)) if isinstance(x, Parts) else copied(x, given.real)
    )


@composes_complex("eq")
def equal(x: Any, other: Any) -> Tensor:
    a, b = parts_of(x), parts_of(other)
    is_equal: Tensor = (a.real == b.real) & (a.imag == b.imag)
    return is_equal


@composes_complex("linear")
def linear(x: Parts, weight: Parts, bias: Parts | None = None) -> Parts:
    result = product(x, weight, torch.nn.functional.linear)
    return finite(result if bias is None else add(result, bias))


@composes_complex("linalg_vector_norm")
def vector_norm(x: Parts, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x.length(), ord, dim, keepdim)


def _joined(join: Callable[..., Tensor], tensors: Sequence[Any], dim: int = 0) -> Parts:
    every = [parts_of(x) for x in tensors]
    return Parts(join([x.real for x in every], dim), join([x.imag for x in every], dim))


def _filled(
    fill_value: Any,
    x: Any = None,
    size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Any:
    like = None if x is None else parts_of(x).real
    own = torch.get_default_dtype() if like is None else like.dtype
    shape = like.shape if size is None and like is not None else size or ()
    device = device or (None if like is None else like.device)
    made = parts_of(fill_value).each(
        lambda value: torch.full(shape, value, dtype=dtype.to_real() if dtype else own, device=device)
    )
    return made if dtype is None or dtype.is_complex else made.real


def _from_parts(real: Tensor, imag: Tensor) -> Parts:
    if real.dtype != imag.dtype or not real.is_floating_point():
        raise Decline
    return Parts(real, imag)


_SHORT_RULES: dict[str, Callable[..., Any]] = {
    "complex": _from_parts,
    "mul": lambda x, other: product(x, other),
    "rsub": lambda x, other, alpha=1: sub(other, x, alpha),
    "reciprocal": lambda x: div(1.0, x),
    "sqrt": lambda x: power(x, 0.5),
    "abs": lambda x: x.length(),
    "sgn": lambda x: finite(x).each(lambda part: torch.where(x.length() == 0, 0, part / x.length())),
    "sin": lambda x: finite(Parts(x.real.sin() * x.imag.cosh(), x.real.cos() * x.imag.sinh())),
    "cos": lambda x: finite(Parts(x.real.cos() * x.imag.cosh(), -x.real.sin() * x.imag.sinh())),
    "_conj conj_physical _conj_physical": lambda x: x.conj(),
    "view_as_real": lambda x: torch.stack([x.real, x.imag], -1),
    "ne": lambda x, other: ~equal(x, other),
    "isnan": lambda x: x.real.isnan() | x.imag.isnan(),
    "isinf": lambda x: x.real.isinf() | x.imag.isinf(),
    "isfinite": lambda x: x.real.isfinite() & x.imag.isfinite(),
    "matmul": lambda x, other: finite(product(x, other, torch.matmul)),
    "mm bmm": lambda x, mat2: finite(product(x, mat2, torch.matmul)),
    "mv": lambda x, vec: finite(product(x, vec, torch.matmul)),
    "dot": lambda x, tensor: finite(product(x, tensor, torch.matmul)),
    "cat": functools.partial(_joined, torch.cat),
    "stack": functools.partial(_joined, torch.stack),
    "full full_like new_full": _filled,
    "scalar_tensor": lambda s, dtype=None, device=None: _filled(s, dtype=dtype, device=device),
    "fill.Scalar": lambda x, value: _filled(value, x),
    "zero zeros zeros_like new_zeros empty empty_like new_empty": functools.partial(_filled, 0.0),
    "ones ones_like new_ones": functools.partial(_filled, 1.0),
}
for _names, _rule in _SHORT_RULES.items():
    composes_complex(_names)(_rule)
