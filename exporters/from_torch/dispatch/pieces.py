"""`chunk`, `split` and `unbind` into as many pieces as the data decides, for a `for` that takes one after another.

A tuple would need a path for each number of pieces, and each path its own turns.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stillgraph._python.frames import is_only_looped_over
from stillgraph._python.origins import outward, owner
from stillgraph.exporters.from_torch.values import numbers
from stillgraph.exporters.lowering.composing import require_all


class Pieces:
    """`count` views of `size` entries along `dim`. With no `size`, each is one entry, without that axis."""

    def __init__(self, x: torch.Tensor, dim: int, size: Any, count: Any, are_whole: bool = False) -> None:
        self.x, self.dim, self.size, self.count, self.are_whole = x[...], dim, size, count, are_whole

    def __iter__(self) -> Iterator[torch.Tensor]:
        for place in numbers.counting(self.count):
            if self.size is None or self.are_whole:
                yield self.x.select(self.dim, place) if self.size is None else self.x.narrow(self.dim, place, 1)
            else:
                yield self.x[(slice(None),) * self.dim + (slice(place * self.size, (place + 1) * self.size),)]


def _chunk(input: torch.Tensor, chunks: Any, dim: int = 0) -> Pieces | None:
    length, dim = input.shape[dim], dim % input.dim()
    if not numbers.is_symbolic(chunks):
        return None
    require_all(chunks > 0, "a tensor is cut into no chunks")
    if numbers.node_of(chunks) is numbers.node_of(length):
        return Pieces(input, dim, 1, length, are_whole=True)
    size = (length + chunks - 1) // torch.sym_max(chunks, 1)
    count = (length + size - 1) // torch.sym_max(size, 1) if length > 0 else chunks
    return Pieces(input, dim, size, torch.sym_min(count, chunks))


def _split(
    tensor: torch.Tensor, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None
) -> Pieces | None:
    length, size = tensor.shape[dim], split_size_or_sections if split_size is None else split_size
    if type(size) is not int or size < 1 or not numbers.is_symbolic(length):
        return None
    if size == 1 and length > 0:
        return Pieces(tensor, dim % tensor.dim(), 1, length, are_whole=True)
    return Pieces(tensor, dim % tensor.dim(), size, torch.sym_max((length + size - 1) // size, 1))


def _unbind(input: torch.Tensor, dim: int = 0) -> Pieces | None:
    return Pieces(input, dim % input.dim(), None, input.shape[dim]) if numbers.is_symbolic(input.shape[dim]) else None


CUTS: dict[Any, Callable[..., Pieces | None]] = {
    getattr(home, name): cut
    for name, cut in (("chunk", _chunk), ("split", _split), ("unbind", _unbind))
    for home in (torch, torch.Tensor)
}


def for_a_loop(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pieces | None:
    """None where torch's own tuple is as good, or is needed."""
    caller = next(x for x in outward(sys._getframe()) if owner(x.f_code.co_filename) not in ("ours", "torch"))
    dim = kwargs.get("dim", args[-1] if len(args) == 3 - (CUTS[function] is _unbind) else 0)
    is_plain = bool(args) and type(dim) is int and -args[0].dim() <= dim < args[0].dim()
    return CUTS[function](*args, **kwargs) if is_plain and is_only_looped_over(function, caller) else None
