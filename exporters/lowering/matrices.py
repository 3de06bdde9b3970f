"""Small linear algebra, unrolled: inverses, solutions, determinants and factorisations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stillgraph._base.refusals import Unsupported
from stillgraph._torch import factorising
from stillgraph._torch.factorising import MOST_ROTATED, identity, mirrored, nonzero_or_one
from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import is_fixed, places, require_all, require_finite, unrolled
from stillgraph.exporters.lowering.registry import composes, lowers
from stillgraph.rewrites.ir.graph import Node

_MOST_ELIMINATED = 64
_MOST_SQUARINGS = 8  # each doubles the rounding error
_SQUARE = f"Batch axes only. Matrices of up to {_MOST_ELIMINATED} rows."
_ITERATED = f"The shorter side must be fixed, and at most {MOST_ROTATED}."
_NOT_FINITE = "a matrix holds NaN or an infinity"


def _side_of(x: Tensor) -> int:
    if x.dim() < 2 or (is_fixed(*x.shape[-2:]) and x.shape[-2] != x.shape[-1]):
        raise RuntimeError("a square matrix is needed")
    require_finite(x, _NOT_FINITE)
    unrolled(x.shape[-2], _MOST_ELIMINATED, "The side of this matrix")
    return unrolled(x.shape[-1], _MOST_ELIMINATED, "The side of this matrix")


def _no_errors(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:-2], dtype=torch.int32)


@lowers("_linalg_check_errors")
def check_errors(info: Node, api_name: str, is_matrix: bool) -> None:
    """Each rule here clears `exact` where it would have an error to report."""


def _rows_at(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order[..., None], -2)


def _eliminated(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """L and U in one matrix; the order of the rows; its sign; whether each pivot is more than rounding."""
    size = _side_of(x)
    index = places(size, x)
    order, sign, terms = index.expand(x.shape[:-1]), x.new_ones(x.shape[:-2]), x.abs()
    for step in range(size - 1):
        best = x[..., step:, step].abs().argmax(-1, keepdim=True) + step
        swap = torch.where(index == step, best, torch.where(index == best, step, index))
        x, terms, order = _rows_at(x, swap), _rows_at(terms, swap), order.gather(-1, swap)
        sign = torch.where(best[..., 0] == step, sign, -sign)
        is_later, row = index > step, x[..., step, None, :]
        factors = torch.where(is_later[:, None], x[..., step, None] / nonzero_or_one(row[..., step, None]), 0)
        taken = factors * torch.where(is_later, row, 0)
        x = torch.where(is_later[:, None] & (index == step), factors, x - taken)
        terms = terms + factors.abs() * torch.where(is_later, terms[..., step, None, :], 0) * (index != step)
    noise = 2 * torch.finfo(x.dtype).eps * terms.diagonal(0, -2, -1)
    return x, order, sign, x.diagonal(0, -2, -1).abs() > noise


def _substituted(triangle: Tensor, sides: Tensor, upper: bool, has_unit_diagonal: bool = False) -> Tensor:
    size = triangle.shape[-1]
    index = places(size, sides)[:, None]
    for step in reversed(range(size)) if upper else range(size):
        row = sides[..., step, None, :]
        row = row if has_unit_diagonal else row / triangle[..., step, None, step, None]
        is_open = index < step if upper else index > step
        sides = torch.where(index == step, row, sides - torch.where(is_open, triangle[..., step, None], 0) * row)
    return sides


def _solved(x: Tensor, sides: Tensor) -> Tensor:
    factors, order, _, is_regular = _eliminated(x)
    require_all(is_regular, "a matrix is singular, or within rounding of it", "range")
    require_all(sides.shape[-2] == x.shape[-1], "the right side does not fit the matrix")
    require_finite(sides, _NOT_FINITE)
    permuted = (order[..., None] == places(x.shape[-1], x)).to(x.dtype) @ sides
    return _substituted(factors, _substituted(factors, permuted, upper=False, has_unit_diagonal=True), upper=True)


@composes("linalg_inv_ex", limit=_SQUARE)
def inverse(x: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return _solved(x, identity(x.shape[-1], x.shape[-1], x)), _no_errors(x)


@composes("linalg_solve", limit=_SQUARE)
def solve(x: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if B.dim() == 1 or (B.dim() == x.dim() - 1 and B.shape == x.shape[:-1]):
        return _solved(x, B[..., None])[..., 0]
    return _solved(x, B) if left else _solved(x.mT, B.mT).mT


@composes("linalg_solve_ex", limit=_SQUARE)
def solve_with_errors(x: Tensor, B: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    return solve(x, B, left), _no_errors(x)


@composes("linalg_solve_triangular", limit=_SQUARE)
def solve_triangular(x: Tensor, B: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_triangular(x.mT, B.mT, not upper, True, unitriangular).mT
    require_all(B.shape[-2] == _side_of(x.triu() if upper else x.tril()), "the right side does not fit the matrix")
    batch = torch.broadcast_tensors(x.sum(-1, keepdim=True), B)[1]
    result = _substituted(x, batch, upper, unitriangular)
    require_finite(result, "a triangular matrix is singular")
    return result


@composes("linalg_det", limit=_SQUARE)
def determinant(x: Tensor) -> Tensor:
    if is_fixed(*x.shape) and x.shape[-1] > _MOST_ELIMINATED:
        raise Decline  # ONNX has an operator for it, which few accelerators do
    factors, _, sign, _ = _eliminated(x)
    return sign * factors.diagonal(0, -2, -1).prod(-1)


@composes("linalg_slogdet", limit=_SQUARE)
def log_determinant(x: Tensor) -> tuple[Tensor, Tensor]:
    if is_fixed(*x.shape) and x.shape[-1] > _MOST_ELIMINATED:
        raise Decline
    factors, _, sign, is_regular = _eliminated(x)
    require_all(is_regular, "a matrix is singular, or within rounding of it", "range")
    pivots = factors.diagonal(0, -2, -1)
    return sign * pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@composes("linalg_cholesky_ex", limit=_SQUARE)
def cholesky(x: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rest = lower = mirrored(x, upper)
    size = _side_of(rest)
    index = places(size, x)
    for step in range(size):
        column = (
            torch.where(index[:, None] >= step, rest[..., step, None], 0) / rest[..., step, None, step, None].sqrt()
        )
        lower, rest = torch.where(index == step, column, lower), rest - column * column.mT
    noise = 2 * size * torch.finfo(x.dtype).eps * x.diagonal(0, -2, -1).abs()
    is_definite = lower.diagonal(0, -2, -1) ** 2 > noise
    require_all(is_definite, "a matrix is not positive definite, or only within rounding", "range")
    return lower.mT if upper else lower, _no_errors(x)


@composes("cholesky_solve", limit=_SQUARE)
def cholesky_solve(x: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mT if upper else input2
    return solve_triangular(lower.mT, solve_triangular(lower, x, upper=False), upper=True)


@composes("cholesky_inverse", limit=_SQUARE)
def cholesky_inverse(x: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(identity(x.shape[-1], x.shape[-1], x), x, upper)


def _is_tall(x: Tensor) -> bool:
    """A side that depends on the data is taken for the longer one."""
    rows, columns = x.shape[-2:]
    if is_fixed(rows, columns):
        return rows >= columns
    is_tall = is_fixed(columns)
    require_all(rows >= columns if is_tall else columns >= rows, "a matrix has too few rows or columns", "range")
    return is_tall


@composes("linalg_qr", limit=f"The shorter side must be fixed, and at most {_MOST_ELIMINATED}.")
def qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    steps = unrolled(x.shape[-1 if _is_tall(x) else -2], _MOST_ELIMINATED, "The shorter side of this matrix")
    require_finite(x, _NOT_FINITE)
    if not steps:
        raise Decline
    kept = x.shape[-2] if mode == "complete" else steps
    q, r = factorising.householder(x, steps, kept)
    return x.new_zeros(0) if mode == "r" else q, r[..., :kept, :]


@composes("_linalg_eigh", limit=_ITERATED)
def eigh(x: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    symmetric = mirrored(x, UPLO.upper() == "U")
    if not unrolled(_side_of(symmetric), MOST_ROTATED, "The side of this matrix"):
        return x.new_zeros(x.shape[:-1]), x.clone() if compute_v else x.new_zeros(0)
    values, vectors, has_converged = factorising.eigh(symmetric)
    require_all(has_converged, "the eigenvalues have not converged", "range")
    return values, vectors if compute_v else x.new_zeros(0)


@composes("_linalg_svd", limit=_ITERATED)
def svd(x: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> tuple[Tensor, ...]:
    is_tall = _is_tall(x)
    tall = x if is_tall else x.mT
    require_finite(x, _NOT_FINITE)
    if unrolled(tall.shape[-1], MOST_ROTATED, "The shorter side of this matrix"):
        left, values, right, has_converged = factorising.svd(tall, full_matrices)
        require_all(has_converged, "the singular values have not converged", "range")
    else:
        *batch, rows, _ = tall.shape
        left = identity(rows, rows if full_matrices else 0, x).expand(*batch, -1, -1)
        values, right = x.new_zeros(*batch, 0), x.new_zeros(*batch, 0, 0)
    if not compute_uv:
        return x.new_zeros(0), values, x.new_zeros(0)
    return (left, values, right.mT) if is_tall else (right, values, left.mT)


def _pseudo_inverse(x: Tensor, absolute: Any, relative: Any) -> tuple[Tensor, Tensor, Tensor]:
    """With the singular values, and those that count."""
    left, values, right = svd(x)
    least = (relative * values[..., :1]).clamp(min=absolute).to(x.dtype)
    counts = values > least
    return right.mT @ (torch.where(counts, 1 / values, 0)[..., None] * left.mT), values, counts


def _rounding_of(x: Tensor) -> Any:
    return torch.finfo(x.dtype).eps * torch.sym_max(*x.shape[-2:])


@composes("linalg_pinv.atol_rtol_tensor", limit=_ITERATED)
def pinv(x: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Tensor:
    absolute = x.new_zeros(()) if atol is None else atol
    relative = torch.where(absolute > 0, 0, x.new_full((), _rounding_of(x))) if rtol is None else rtol
    return _pseudo_inverse(mirrored(x, False) if hermitian else x, absolute[..., None], relative[..., None])[0]


@composes("linalg_lstsq", limit=_ITERATED)
def lstsq(x: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None) -> tuple[Tensor, ...]:
    driver = driver or ("gelsy" if x.is_cpu else "gels")
    is_vector = b.dim() == 1 or (b.dim() == x.dim() - 1 and b.shape == x.shape[:-1])
    sides, relative = b[..., None] if is_vector else b, _rounding_of(x) if rcond is None else rcond
    if is_fixed(*x.shape[-2:]) and 0 in x.shape[-2:]:
        raise Unsupported("This least-squares problem has no rows or no columns.")
    inverted, values, counts = _pseudo_inverse(x, 0, relative)
    require_all(values > 4 * relative * values[..., :1], "a least-squares matrix lacks full rank", "range")
    solution, nothing = inverted @ sides, x.new_zeros(0)
    has_residuals = driver != "gelsy" and x.shape[-2] > x.shape[-1]
    return (
        solution[..., 0] if is_vector else solution,
        ((x @ solution - sides) ** 2).sum(-2) if has_residuals else nothing,
        nothing.long() if driver == "gels" else counts.sum(-1),
        values if driver in ("gelsd", "gelss") else nothing,
    )


@composes("linalg_matrix_exp.default", limit=f"Columns whose absolute sum is up to {2**_MOST_SQUARINGS:,}.")
def exponential(x: Tensor) -> Tensor:
    """Taylor's series of the matrix, halved until its norm is at most 1, and squared as often."""
    require_all(x.shape[-2] == x.shape[-1], "a square matrix is needed")
    norm = torch.nn.functional.pad(x.abs().sum(-2, keepdim=True), (0, 1), value=1).amax(-1, keepdim=True)
    require_all(norm <= 2**_MOST_SQUARINGS, "a matrix is too large for its exponential, or holds NaN", "range")
    halvings, one = norm.log2().ceil(), identity(x.shape[-1], x.shape[-1], x)
    small, result = x / halvings.exp2(), one
    for term in range(18 if x.dtype == torch.float64 else 10, 0, -1):
        result = one + small @ result / term
    for step in range(_MOST_SQUARINGS):
        result = torch.where(step < halvings, result @ result, result)
    return result


@composes("diagonal_scatter.default")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    result = x.clone()
    diagonal = result.diagonal(offset, dim1, dim2)
    for own, size in zip(src.shape, diagonal.shape, strict=True):
        require_all(own == size, "the source does not match the diagonal")
    diagonal.copy_(src)
    return result


@composes("addbmm.default")
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    require_all(batch1.shape[0] == batch2.shape[0], "the batch sizes of a matrix product do not match")
    require_all(batch1.shape[2] == batch2.shape[1], "sizes do not match in a matrix product")
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@composes("fill_diagonal_")
def fill_diagonal(x: Tensor, fill_value: Any) -> Tensor:
    if x.dim() != 2:
        raise Decline
    return x.masked_fill_(places(x.shape[0], x)[:, None] == places(x.shape[1], x), fill_value)


@composes("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mixed = torch.nn.functional.linear(input1, weight.mT.flatten(0, 1))
    result = (torch.unflatten(mixed, -1, (weight.shape[0], weight.shape[2])) * input2[..., None, :]).sum(-1)
    return result if bias is None else result + bias
