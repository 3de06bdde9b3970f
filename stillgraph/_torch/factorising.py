"""QR, eigenvectors and singular vectors in a fixed number of steps, with plain operators on batches.

The export captures these. Verification runs them too, to tell another choice of signs from a fault.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

MOST_ROTATED = 16
ROUNDINGS = 64  # what may be left off the diagonal, in units of the last place


def identity(rows: int, columns: int, like: Tensor) -> Tensor:
    return torch.eye(rows, columns, dtype=like.dtype, device=like.device)


def nonzero_or_one(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, x)


def mirrored(x: Tensor, upper: bool) -> Tensor:
    """Eager reads one triangle of a symmetric matrix."""
    return x.triu() + x.triu(1).mT if upper else x.tril() + x.tril(-1).mT


def _signs(x: Tensor) -> Tensor:
    return 1 - 2 * (x < 0).to(x.dtype)


def _scale_of(matrix: Tensor) -> Tensor:
    """After a division by it, no square overflows."""
    return nonzero_or_one(matrix.abs().amax((-2, -1), keepdim=True))


def householder(matrix: Tensor, steps: int, columns: int) -> tuple[Tensor, Tensor]:
    """That many columns of Q, and R, with LAPACK's signs."""
    scale = _scale_of(matrix)
    rows, rest, mirrors = torch.arange(matrix.shape[-2], device=matrix.device)[:, None], matrix / scale, []
    for step in range(steps):
        head, tail = rest[..., step : step + 1, step : step + 1], torch.where(rows > step, rest[..., step, None], 0)
        below = (tail * tail).sum(-2, keepdim=True)
        shifted = head + _signs(head) * (head * head + below).sqrt()
        normal = torch.where(rows == step, shifted, tail)
        weighted = torch.where(below > torch.finfo(rest.dtype).tiny, 2 * normal / (shifted * shifted + below), 0)
        rest = rest - weighted @ (normal.mT @ rest)
        mirrors.append((weighted, normal))
    q = identity(matrix.shape[-2], columns, matrix)
    for weighted, normal in reversed(mirrors):
        q = q - weighted @ (normal.mT @ q)
    return q, rest.triu() * scale


@functools.cache
def _rounds(size: int) -> list[list[int]]:
    """Each column's partner in each round of a sweep, as in a tournament. One that sits out is its own."""
    odd = size - 1 + size % 2
    rounds = [[(turn - place) % odd for place in range(odd)] for turn in range(odd)]
    for partners in rounds if odd < size else ():
        alone = next(place for place, partner in enumerate(partners) if partner == place)
        partners[alone] = odd
        partners.append(alone)
    return rounds


def _schedule(size: int, dtype: torch.dtype) -> list[list[int]]:
    """Convergence is quadratic, and a single rotation settles two columns."""
    sweeps = (size - 1) * 2 if size <= 2 else 2 + size.bit_length() + (size + 1) // 3 + (dtype == torch.float64)
    return _rounds(size) * sweeps


def _rotation(symmetric: Tensor, partners: list[int]) -> Tensor:
    """Turns each pair of columns so that their entry off the diagonal vanishes."""
    same, order = identity(len(partners), len(partners), symmetric), torch.tensor(partners, device=symmetric.device)
    side = (order - torch.arange(len(partners), device=order.device)).sign().to(same.dtype)
    swap = same[order]
    diagonal, across = (symmetric * same).sum(-1), (symmetric * swap).sum(-1)
    gap, twice = (diagonal[..., order] - diagonal) * side, (across + across[..., order]) * side
    tangent = twice * _signs(gap) / (gap.abs() + (gap * gap + twice * twice).sqrt()).clamp(min=1e-18)
    cosine = (1 + tangent * tangent).rsqrt()
    return cosine[..., None] * (same + tangent[..., None] * swap)


def _sorted(values: Tensor, vectors: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """Each vector points along one odd direction, so that rounding does not decide its sign."""
    values, order = values.sort(descending=descending, stable=True)
    vectors = vectors.gather(-1, order[..., None, :].expand(vectors.shape))
    direction = torch.arange(2, vectors.shape[-2] + 2, dtype=values.dtype, device=values.device).log()
    return values, vectors * _signs(direction @ vectors)[..., None, :]


def _is_diagonal(matrix: Tensor) -> Tensor:
    apart = matrix * (1 - identity(matrix.shape[-2], matrix.shape[-1], matrix))
    return apart.abs() <= ROUNDINGS * torch.finfo(matrix.dtype).eps * _scale_of(matrix)


def eigh(symmetric: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Values, vectors, and where Jacobi's method has converged."""
    size, scale = symmetric.shape[-1], _scale_of(symmetric)
    rest, vectors = symmetric / scale, identity(size, size, symmetric).expand(symmetric.shape)
    for partners in _schedule(size, symmetric.dtype):
        rotation = _rotation(rest, partners)
        rest, vectors = rotation.mT @ rest @ rotation, vectors @ rotation
    return *_sorted((rest * scale).diagonal(0, -2, -1), vectors, descending=False), _is_diagonal(rest)


def svd(tall: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """U, the values, V, and where it has converged. Rotations make the columns orthogonal."""
    (*batch, rows, size), scale = tall.shape, _scale_of(tall)
    scaled = turned = tall / scale
    right = identity(size, size, tall).expand(*batch, size, size)
    for partners in _schedule(size, tall.dtype):
        rotation = _rotation(turned.mT @ turned, partners)
        turned, right = turned @ rotation, right @ rotation
    values, right = _sorted((turned * turned).sum(-2).sqrt(), right, descending=True)
    left, upper = householder(scaled @ right, size, rows if full else size)  # also completes a basis
    upper = upper[..., :size, :]
    signs = _signs(upper.diagonal(0, -2, -1))
    signs = torch.nn.functional.pad(signs, (0, left.shape[-1] - size), value=1.0)
    return left * signs[..., None, :], values * scale[..., 0], right, _is_diagonal(upper)
