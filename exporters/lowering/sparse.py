"""Products with a constant sparse matrix, as a gather and a sum by row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stillgraph.exporters.lowering import oracle
from stillgraph.exporters.lowering.common import Decline
from stillgraph.exporters.lowering.composing import require_all
from stillgraph.exporters.lowering.registry import composes_on_sparse


def _times(sparse: Tensor, dense: Tensor, is_transposed: bool = False) -> Tensor:
    if sparse.dim() != 2 or sparse.dense_dim() or dense.layout != torch.strided:
        raise Decline
    if dense.dim() == 1:
        return _times(sparse, dense[:, None], is_transposed)[:, 0]
    with oracle.building():
        listed = sparse.detach().to_sparse().coalesce()
        places, values = [axis.clone() for axis in listed.indices()], listed.values().clone()
    step = -1 if is_transposed else 1
    (rows, columns), (height, width) = places[::step], sparse.shape[::step]
    require_all(dense.shape[-2] == width, "sizes do not match in a matrix product")
    result = dense.new_zeros(*dense.shape[:-2], height, dense.shape[-1])
    return result.index_add(-2, rows, dense.index_select(-2, columns) * values[:, None])


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.layout != torch.strided:
        return _times(a, b)
    return _times(b, a, is_transposed=True) if a.dim() == 1 else _times(b, a.mT, is_transposed=True).mT


composes_on_sparse("mm.default bmm.default")(lambda x, mat2: _product(x, mat2))
composes_on_sparse("matmul.default")(lambda x, other: _product(x, other))
composes_on_sparse("mv.default")(lambda x, vec: _product(x, vec))
composes_on_sparse("_sparse_mm.default")(lambda sparse, dense: _product(sparse, dense))


@composes_on_sparse("addmm.default _sparse_addmm.default")
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _product(mat1, mat2) * alpha
    return product if beta == 0 else product + x * beta


@composes_on_sparse("linear.default")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.layout == torch.strided:
        product = _times(x, weight.mT)
    else:
        product = _times(weight, x[..., None, :].mT)[..., 0] if x.dim() == 1 else _times(weight, x.mT).mT
    return product if bias is None else product + bias


@composes_on_sparse("add.Tensor")
def add(x: Tensor, other: Tensor, alpha: Any = 1) -> Tensor:
    if x.layout != torch.strided:
        raise Decline
    with oracle.building():
        other = other.to_dense()
    return x.add(other, alpha=alpha)
