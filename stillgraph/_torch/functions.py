"""A call of a torch function as a value, which a node of the graph can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stillgraph._torch.private import pytree
from stillgraph.rewrites.ir.graph import Node


@dataclass(frozen=True)
class _Slot:
    place: int


@dataclass(frozen=True)
class BoundFunction:
    """A torch function with all but its tensor arguments filled in."""

    function: Callable[..., Any]
    leaves: tuple[Any, ...]
    spec: Any
    output: int = 0

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[BoundFunction, list[Node]]:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]
        places = iter(range(len(nodes)))
        return cls(function, tuple(_Slot(next(places)) if isinstance(x, Node) else x for x in leaves), spec), nodes

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name}[{self.output}]" if self.output else str(name)

    def __hash__(self) -> int:
        return hash((self.function, self.leaves, self.output))

    def whole_result(self, *tensors: torch.Tensor) -> Any:
        leaves = [tensors[leaf.place] if isinstance(leaf, _Slot) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.function(*args, **kwargs)

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = pytree.tree_leaves(self.whole_result(*tensors))[self.output]
        return result
