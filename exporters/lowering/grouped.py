"""Products by group, as experts use them, and bags of embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from stillgraph.exporters.lowering.composing import places, require_all
from stillgraph.exporters.lowering.registry import composes


def _group_of(length: int, ends: Tensor) -> Tensor:
    """For each place. One past the last end has no group, and eager leaves its result unset."""
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    require_all((starts <= ends) & (ends <= length), "the ends of the groups do not rise within the tensor", "range")
    return (places(length, ends)[:, None] >= ends).sum(1)


@composes("_grouped_mm")
def grouped_mm(x: Tensor, mat2: Tensor, offs: Tensor | None = None, out_dtype: torch.dtype | None = None) -> Tensor:
    """Each row meets each group's matrix, as it must where the shapes may not depend on the routing."""
    if offs is None:
        return x @ mat2
    if x.dim() == 3:
        return grouped_mm(mat2.mT, x.mT, offs).mT
    if mat2.dim() == 2:
        is_own = _group_of(x.shape[1], offs) == places(offs.shape[0], x)[:, None]
        return torch.where(is_own[:, None], x, 0) @ torch.where(is_own[..., None], mat2, 0)
    group = _group_of(x.shape[0], offs)
    chosen = (x @ mat2)[group.clamp(max=offs.shape[0] - 1), places(x.shape[0], x)]
    return torch.where(group[:, None] < offs.shape[0], chosen, 0)


@composes("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    total, offsets = indices.shape[0], offsets.long()
    edges = offsets if include_last_offset else torch.cat([offsets, offsets.new_full([1], total)])
    require_all(edges.shape[0] > 0, "there is no last offset")
    require_all((offsets[:1] == 0).all() & (edges[-1] <= total), "the offsets do not run from 0 to the indices' end")
    require_all((edges[:-1] <= edges[1:]).all() & (edges[-1] == total), "the offsets do not rise to the end", "range")
    bags = edges.shape[0] - 1
    bag = torch.searchsorted(edges, places(total, indices), right=True) - 1
    if padding_idx is not None:
        bag = torch.where(indices == padding_idx % weight.shape[0], bags, bag)
    rows = torch.embedding(weight, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    table = weight.new_zeros(bags + 1, weight.shape[1])  # the last bag takes what belongs to none
    bag = torch.where(bag < 0, bags, bag)[:, None].expand(rows.shape)
    if mode == 2:
        require_all(~rows.isnan(), "the maximum of a bag meets NaN", "range")
    result = table.scatter_reduce(0, bag, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return result[:bags], *[offsets.new_zeros(0)] * 3


@composes("embedding_renorm.default")
def embedding_renorm(x: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    is_read = x.new_zeros(x.shape[0], dtype=torch.bool).index_fill(0, indices.flatten().long(), True)
    norm = torch.linalg.vector_norm(x, norm_type, 1, keepdim=True)
    return torch.where(is_read[:, None] & (norm > max_norm), x * (max_norm / (norm + 1e-7)), x)
