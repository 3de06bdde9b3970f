"""Real tensors during a capture.

Whatever does not depend on the inputs is computed for real, so anchors and pruning masks become
constants. A real tensor turns into a traced one, with all its views, once traced data is written to it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from stillgraph._base.refusals import Unsupported
from stillgraph._heap.records import geometry_of
from stillgraph._torch.private import pytree, storage_key
from stillgraph.exporters.from_torch.values.layouts import layout_of
from stillgraph.exporters.from_torch.values.sharing import is_shared_with_numpy
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.rewrites.ir.graph import Node, constant

Recipe = Callable[[], Traced]

QUANTISED = (
    "This layer has been converted to one of torch's own quantised kernels that has no rule.",
    "Export it as it was before convert(). Fake quantisation is followed, and so are the dynamic Linear, LSTM and GRU.",
)


class RealTensors:
    """The real tensors of one run. Its tables keep them alive, so that no other gets the same id or storage."""

    def __init__(self) -> None:
        self._born: set[int] = set()  # memory allocated in this run, which the model may still change
        self._views: dict[int, tuple[torch.Tensor, Recipe]] = {}
        self._roots: dict[int, dict[Hashable, tuple[torch.Tensor, Traced]]] = {}  # stand-ins, by storage
        self._rebound: dict[int, tuple[torch.Tensor, Traced]] = {}  # tensors that left their storage

    def note(self, result: Any, source: torch.Tensor | None, replay: Callable[[Traced], Any]) -> None:
        """Remembers whether each tensor in `result` is new, or a view that `replay` makes of `source`."""
        for index, tensor in enumerate(pytree.tree_leaves(result)):
            if not isinstance(tensor, torch.Tensor) or tensor is source:
                continue
            if source is None or storage_key(tensor) != storage_key(source):
                self._born.add(storage_key(tensor))
            else:

                def again(base: Recipe = self._recipe(source), index: int = index) -> Traced:  # noqa: B008
                    view: Traced = pytree.tree_leaves(replay(base()))[index]
                    return view

                self._views[id(tensor)] = tensor, again

    def note_moved(self, tensor: torch.Tensor) -> None:
        """Its sizes or its storage were changed in place."""
        self._views.pop(id(tensor), None)
        self._rebound.pop(id(tensor), None)

    def is_born(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self._born

    def is_rebound(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._rebound

    def is_traced(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, Traced) or id(tensor) in self._rebound:
            return True
        return bool(self._roots) and storage_key(tensor) in self._roots

    def _constant(self, tensor: torch.Tensor) -> Node:
        if tensor.is_complex():
            raise Unsupported("A file has no complex outputs or lists.", "Pass it through torch.view_as_real() first.")
        if tensor.layout != torch.strided:
            raise Unsupported("A sparse tensor can only be a constant factor of a product.", "Call to_dense() first.")
        if tensor.is_meta:
            raise Unsupported(
                "This tensor is on the meta device, and has no values.", "Load the model's weights first."
            )
        if tensor.is_quantized:
            raise Unsupported(*QUANTISED)
        if self.is_born(tensor) or _may_change_unseen(tensor):
            core = tensor[tuple(slice(1) if step == 0 else slice(None) for step in tensor.stride())]
            tensor = core.clone().expand(tensor.shape)
        return constant(tensor)

    def node(self, tensor: torch.Tensor) -> Node:
        return self.lift(tensor).stands_for.node if self.is_traced(tensor) else self._constant(tensor)

    def lift(self, tensor: torch.Tensor) -> Traced:
        """The traced tensor that stands for `tensor`, and for all that shares its memory, from now on."""
        if isinstance(tensor, Traced):
            return tensor
        return self._rebound[id(tensor)][1] if id(tensor) in self._rebound else self._recipe(tensor)()

    def _recipe(self, tensor: torch.Tensor) -> Recipe:
        if id(tensor) in self._views:
            return self._views[id(tensor)][1]
        alias, is_weight = tensor.detach(), isinstance(tensor, torch.nn.Parameter)  # `tensor` itself may move
        return lambda: self._root(alias, is_mirrored=not is_weight and is_shared_with_numpy(alias))

    def _root(self, tensor: torch.Tensor, is_mirrored: bool) -> Traced:
        roots, index = self._roots.setdefault(storage_key(tensor), {}), geometry_of(tensor)
        if index not in roots:
            traced = Traced.holding(self._constant(tensor), tensor.device, layout_of(tensor))
            memory = traced.stands_for.memory
            memory.origin = None if self.is_born(tensor) else index
            memory.mirror = tensor if is_mirrored else None
            memory.is_overlapped = any(
                step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True)
            )
            for other, rival in roots.values():
                if _span(other).start < _span(tensor).stop and _span(tensor).start < _span(other).stop:
                    if rival.stands_for.memory.was_written:
                        raise Unsupported(
                            "This tensor shares its memory with another one that the model writes to.",
                            "Give each its own with clone(), or take the view where it is used.",
                        )
                    memory.is_overlapped = rival.stands_for.memory.is_overlapped = True
            roots[index] = tensor, traced
        return roots[index][1]

    def rebind(self, tensor: torch.Tensor, source: Traced) -> None:
        """Makes `tensor` another name for the memory of `source`. Its earlier views stay where they were."""
        if isinstance(tensor, Traced):
            tensor.become(source)
        elif source.stands_for.chain.shape == tuple(tensor.shape) and source.dtype == tensor.dtype:
            self._rebound[id(tensor)] = (
                tensor,
                Traced.over(source.stands_for.memory, source.stands_for.chain, tensor.device),
            )
        else:
            raise Unsupported(
                "This gives a tensor that did not depend on the data other sizes or another dtype, in place.",
                "Assign the result to a variable instead.",
            )

    def saved(self) -> Callable[[], None]:
        """Gives a function that puts the tables back, and the stand-ins for what was there before the run."""
        views, rebound = dict(self._views), dict(self._rebound)
        roots = {key: dict(found) for key, found in self._roots.items()}
        lasting = [traced for key in roots.keys() - self._born for _, traced in roots[key].values()]
        undos = [traced.saved() for traced in lasting]

        def undo() -> None:
            self._views, self._roots, self._rebound = views, roots, rebound
            for one in undos:
                one()

        return undo

    def _written_roots(self) -> Iterator[tuple[torch.Tensor, Traced]]:
        for roots in self._roots.values():
            for tensor, traced in roots.values():
                if traced.stands_for.memory.origin is not None and traced.stands_for.memory.was_written:
                    yield tensor, traced

    def _rebound_from_before(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._rebound.values() if not self.is_born(tensor)]

    def overwritten(self) -> list[torch.Tensor]:
        """Stand-ins for the tensors from before the run that it has given other values."""
        return [*self._rebound_from_before(), *(traced for _, traced in self._written_roots())]

    def overwritten_tensors(self) -> list[torch.Tensor]:
        return [*self._rebound_from_before(), *(real for real, _ in self._written_roots())]

    def overwritten_storages(self) -> list[int]:
        return list(map(storage_key, self.overwritten_tensors()))


def _may_change_unseen(tensor: torch.Tensor) -> bool:
    """Weights that were mapped from a file look the same, and are too large to copy at each use."""
    return is_shared_with_numpy(tensor) and not isinstance(tensor, torch.nn.Parameter)


def _span(tensor: torch.Tensor) -> range:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + reach + 1) * tensor.itemsize)
