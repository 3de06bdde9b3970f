"""Real tensors during a capture.

Whatever does not depend on the inputs is computed for real, so anchors and pruning masks become
constants. A real tensor turns into a traced one, with all its views, once traced data is written to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stillgraph.exporters._capture import views
from stillgraph.exporters._capture.tensor import Traced
from stillgraph.exporters._torch_private import pytree, storage_key
from stillgraph.rewrites._graph import Node, constant
from stillgraph.rewrites._sites import Unsupported

Replay = Callable[[Traced], Traced]


def layout_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of axes in memory that a result computed from `tensor` inherits."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    layout = tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))
    return None if layout == tuple(range(tensor.dim())) else layout


class RealTensors:
    def __init__(self) -> None:
        self._born: set[int] = set()  # memory allocated in this run, which the model may still change
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor, Replay]] = {}
        self._roots: dict[int, dict[object, tuple[torch.Tensor, Traced]]] = {}  # stand-ins, by storage

    def note(self, result: Any, source: torch.Tensor | None, replay: Callable[[Traced], Any]) -> None:
        """Remembers whether each tensor in `result` is new, or a view that `replay` makes of `source`."""
        for place, tensor in enumerate(pytree.tree_leaves(result)):
            if not isinstance(tensor, torch.Tensor) or tensor is source:
                continue
            if source is None or storage_key(tensor) != storage_key(source):
                self._born.add(storage_key(tensor))
            else:

                def again(base: Traced, place: int = place) -> Traced:
                    view: Traced = pytree.tree_leaves(replay(base))[place]
                    return view

                self._views[id(tensor)] = tensor, source, again

    def is_born(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._born

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Traced) or (bool(self._roots) and storage_key(tensor) in self._roots)

    def _constant(self, tensor: torch.Tensor) -> Node:
        if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided or tensor.is_meta:
            raise Unsupported("Complex, quantised, sparse and meta tensors cannot be part of the graph.")
        if self.is_born(tensor):
            core = tensor[tuple(slice(1) if step == 0 else slice(None) for step in tensor.stride())]
            tensor = core.clone().expand(tensor.shape)
        return constant(tensor)

    def node(self, tensor: torch.Tensor) -> Node:
        return self.lift(tensor).node if self.is_traced(tensor) else self._constant(tensor)

    def lift(self, tensor: torch.Tensor) -> Traced:
        """The traced tensor that stands for `tensor`, and for all that shares its memory, from now on."""
        if isinstance(tensor, Traced):
            return tensor
        if id(tensor) in self._views:
            _, source, replay = self._views[id(tensor)]
            return replay(self.lift(source))
        roots = self._roots.setdefault(storage_key(tensor), {})
        place = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
        if place not in roots:
            if any(traced.memory.was_written for _, traced in roots.values()):
                raise Unsupported("This tensor shares its memory with another one that the model writes to.")
            roots[place] = tensor, Traced.holding(self._constant(tensor), tensor.device, layout_of(tensor))
        return roots[place][1]

    def layout(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        if not self.is_traced(tensor):
            return layout_of(tensor)
        traced = self.lift(tensor)
        plain = views.is_plain(traced.chain, traced.memory)
        return None if plain else layout_of(views.shadow(traced.chain, traced.memory))
