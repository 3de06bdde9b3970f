"""Products of arrays, and small linear algebra."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillgraph.exporters.from_numpy.array import Array
from stillgraph.exporters.from_numpy.converting import as_array, axes_of, promoted, wrapped
from stillgraph.exporters.from_numpy.rules.reductions import sum_
from stillgraph.exporters.from_numpy.rules.registry import follows, only, with_methods
from stillgraph.exporters.from_numpy.rules.shapes import diagonal
from stillgraph.exporters.from_numpy.rules.ufuncs import apply
from stillgraph.exporters.lowering.composing import require_all

_SQUARE = "A fixed side of up to 64."
_ITERATED = "A fixed side of up to 16. The signs of vectors are open."


def _product(function: Callable[..., Tensor], *operands: Any) -> Array:
    arrays = promoted(list(map(as_array, operands)))
    dtype = arrays[0].dtype
    return wrapped(function(*(x.tensor if dtype.kind == "f" else x.tensor.long() for x in arrays)), dtype)


@follows("matmul")
def matmul(a: Any, b: Any, /) -> Array:
    return _product(torch.matmul, a, b)


@follows(with_methods("dot"))
def dot(a: Any, b: Any) -> Array:
    left, right = as_array(a), as_array(b)
    if not left.ndim or not right.ndim:
        return apply(np.multiply, left, right)
    return matmul(left, right) if right.ndim < 3 else tensordot(left, right, (-1, -2))


follows("linalg.multi_dot")(lambda arrays: functools.reduce(dot, arrays))
follows("outer")(lambda a, b: _product(lambda x, y: x.flatten()[:, None] * y.flatten(), a, b))


@follows("inner")
def inner(a: Any, b: Any, /) -> Array:
    return tensordot(a, b, (-1, -1)) if as_array(a).ndim and as_array(b).ndim else dot(a, b)


@follows("tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    left, right = as_array(a), as_array(b)
    own, other = (range(-axes, 0), range(axes)) if type(axes) is int else axes
    pairs = axes_of(own, left.ndim), axes_of(other, right.ndim)
    for first, second in zip(*pairs, strict=True):
        require_all(left.shape[first] == right.shape[second], "the axes to sum over differ in length")
    return _product(lambda x, y: torch.tensordot(x, y, pairs), left, right)


@follows("einsum", keeps_order=False, limit="Of two operands or more.")
def einsum(subscripts: str, first: Any, second: Any, /, *others: Any, optimize: Any = False) -> Array:
    return _product(functools.partial(torch.einsum, subscripts), first, second, *others)


@follows("cross", limit="Of vectors of three.")
def cross(a: Any, b: Any) -> Array:
    only(lengths=((as_array(a).shape[-1], as_array(b).shape[-1]), (3, 3)))
    return _product(lambda x, y: x.roll(-1, -1) * y.roll(1, -1) - x.roll(1, -1) * y.roll(-1, -1), a, b)


@follows(with_methods("trace"))
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return sum_(diagonal(a, offset, axis1, axis2), -1)


@follows("linalg.norm", limit="Of vectors, and the Frobenius norm.")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    array = as_array(x)
    tensor = array.tensor if array.dtype.kind == "f" else array.tensor.double()
    axes = axes_of(axis, array.ndim)
    if len(axes) != 1:
        only(ord=(ord, None, "fro"))
    if ord in (None, 2, "fro"):  # NumPy adds up the plain squares, also where they overflow
        return Array(sum_(Array(tensor * tensor), tuple(axes), keepdims=keepdims).tensor.sqrt())
    return Array(torch.linalg.vector_norm(tensor, ord, axes, bool(keepdims)))


def _in_double(function: Callable[..., Any], *operands: Any) -> Any:
    """NumPy computes in float64, whatever it gets."""
    arrays = list(map(as_array, operands))
    if any(array.dtype == np.float16 for array in arrays):
        raise TypeError("array type float16 is unsupported in linalg")
    for array in arrays:
        require_all(array.tensor.isfinite(), "a matrix is not finite", "range")
    dtype = torch.float32 if all(array.dtype == np.float32 for array in arrays) else torch.float64
    found = function(*(array.tensor.double() for array in arrays))
    return Array(found.to(dtype)) if isinstance(found, Tensor) else [Array(part.to(dtype)) for part in found]


def _solved(matrix: Tensor, sides: Tensor) -> Tensor:
    """torch also takes a stack of vectors for its right side, as NumPy 1 does."""
    if sides.dim() == 1:
        return _solved(matrix, sides[:, None])[..., 0]
    if sides.dim() == matrix.dim() - 1 and np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return _solved(matrix, sides[..., None])[..., 0]
    found: Tensor = torch.linalg.solve(matrix, sides[(*[None] * (matrix.dim() - sides.dim()), ...)])
    return found


follows("linalg.solve", limit=_SQUARE)(lambda a, b: _in_double(_solved, a, b))
follows("linalg.inv", limit=_SQUARE)(lambda a: _in_double(torch.linalg.inv, a))
follows("linalg.det", limit=_SQUARE)(lambda a: _in_double(torch.linalg.det, a))
follows("linalg.cholesky", limit=_SQUARE)(lambda a: _in_double(torch.linalg.cholesky, a))
follows("linalg.eigvalsh", limit=_ITERATED)(lambda a: _in_double(torch.linalg.eigvalsh, a))
follows("linalg.pinv", limit=_ITERATED)(lambda a, rcond=1e-15: _in_double(lambda x: torch.linalg.pinv(x, rcond), a))


@follows("linalg.eigh", limit=_ITERATED)
def eigh(a: Any) -> Any:
    return type(np.linalg.eigh([[1]]))(*_in_double(torch.linalg.eigh, a))


@follows("linalg.svd", limit=_ITERATED)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return _in_double(torch.linalg.svdvals, a)
    return type(np.linalg.svd([[1]]))(*_in_double(lambda x: torch.linalg.svd(x, full_matrices), a))
