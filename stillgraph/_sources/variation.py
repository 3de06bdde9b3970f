"""What may differ between the calls of one file: the sizes of some axes, the batch, and the state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Manifest
from stillgraph._sources.trees import Call, describe


@dataclass(frozen=True)
class Variation:
    axes: Mapping[int, Mapping[int, str]] = field(default_factory=dict)  # by the tensor's place, then by the axis
    capacities: Mapping[str, int] = field(default_factory=dict)
    is_batched: bool = False
    is_stateful: bool = False
    renews_arguments: bool = True  # each call of a stream gets the objects among its arguments as they were at first
    written: tuple[str, ...] = ()  # the paths of the tensors in the arguments that are outputs too
    least: Mapping[str, int] = field(default_factory=dict)  # of the axes that are never empty
    shared: frozenset[int] = frozenset()  # in a batch, the places of the tensors that have no axis for it

    @classmethod
    def of_file(cls, manifest: Manifest | None, capacities: Mapping[str, int]) -> Variation:
        if manifest is None:
            return cls()
        axes = [{axis: count for axis, count in enumerate(given.counts) if count} for given in manifest.inputs]
        variation = cls(dict(enumerate(axes)), capacities, bool(manifest.batch), bool(manifest.state))
        written = tuple(output.path for output in manifest.written)
        shared = frozenset(manifest.batch_shared)
        return replace(variation, renews_arguments=manifest.renews_arguments, written=written, shared=shared)

    def applied_to(self, call: Call) -> Call:
        return replace(call, written=self.written, is_renewed=self.renews_arguments or not self.is_stateful)

    def shape_of(self, place: int, tensor: torch.Tensor) -> list[int | str]:
        """With its name for each axis that varies."""
        named = ({0: "batch"} if self.is_batched and place not in self.shared else {}) | dict(self.axes.get(place, {}))
        return [named.get(axis, size) for axis, size in enumerate(tensor.shape)]

    def sizes(self, call: Call, label: str = "A sample") -> dict[str, int]:
        found: dict[str, int] = {}
        for place, tensor in enumerate(call.tensors):
            for name, size in zip(self.shape_of(place, tensor), tensor.shape, strict=True):
                if isinstance(name, str) and found.setdefault(name, size) != size:
                    shapes = ", ".join(map(describe, call.tensors))
                    raise UsageError(f"{label} is ({shapes}), so its axis {name} has two sizes. They must be equal.")
        return found

    def fits(self, call: Call) -> bool:
        return all(size <= self.capacities.get(name, size) for name, size in self.sizes(call).items())

    def require_fit(self, call: Call, label: str) -> None:
        if self.is_batched and not all(tensor.dim() and len(tensor) for tensor in self._with_items(call)):
            shapes = ", ".join(map(describe, call.tensors))
            raise UsageError(f"{label} is ({shapes}). With dynamic_batch, each tensor needs a first axis with items.")
        for name, size in self.sizes(call, label).items():
            if size > self.capacities.get(name, size):
                raise UsageError(
                    f"{label} has {size} entries on the axis {name}, whose capacity is {self.capacities[name]}. "
                    f"Pass capacity={{{name!r}: {size}}} or more."
                )

    def item_count(self, call: Call) -> int:
        return len(self._with_items(call)[0]) if self.is_batched else 1

    def item_names(self, name: str, call: Call) -> list[str]:
        count = self.item_count(call)
        return [name] if count == 1 else [f"{name}, item {place}" for place in range(count)]

    def item(self, call: Call, place: int) -> Call:
        if not self.is_batched:
            return call
        return call.replaced([x if at in self.shared else x[place : place + 1] for at, x in enumerate(call.tensors)])

    def _with_items(self, call: Call) -> list[torch.Tensor]:
        return [x for place, x in enumerate(call.tensors) if place not in self.shared]

    def batch_of(self, calls: Sequence[Call]) -> Call:
        """What is shared is the first one's."""
        columns = enumerate(zip(*(call.tensors for call in calls), strict=True))
        return calls[0].replaced([parts[0] if at in self.shared else torch.cat(parts) for at, parts in columns])

    def resized(self, call: Call, sizes: Mapping[str, int]) -> Call:
        """Entries are repeated or dropped."""
        tensors = call.tensors
        for place, axes in self.axes.items():
            for axis, name in axes.items():
                x, size = tensors[place], sizes.get(name, tensors[place].shape[axis])
                if x.shape[axis]:
                    tensors[place] = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
                else:
                    tensors[place] = x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
        return call.replaced(tensors)

    def cut(self, call: Call) -> Call:
        return self.resized(call, {axis: min(n, self.capacities.get(axis, n)) for axis, n in self.sizes(call).items()})

    def other_calls(self, name: str, call: Call) -> Iterator[tuple[str, Call]]:
        """Made from a sample, so that each thing that may vary does."""
        largest = self.capacities
        between = {axis: max(room * (2 + at % 2) // 5, 1) for at, (axis, room) in enumerate(largest.items())}
        is_image = any(len(set(axes.values())) > 1 for axes in self.axes.values())
        smallest = (2, 1) if is_image else (2, 1, 0)  # `roi_align` ends the process on an image of no pixels
        tried = [dict(largest), between, *({axis: min(n, room) for axis, room in largest.items()} for n in smallest)]
        for sizes in {str(sizes): sizes for sizes in tried if sizes}.values():
            yield f"{name}, with {', '.join(f'{axis}={n}' for axis, n in sizes.items())}", self.resized(call, sizes)
        if self.is_batched or self.is_stateful:
            yield f"{name}, mirrored", mirrored(call)
            yield f"{name}, again", call
        if self.is_stateful:
            yield f"{name}, once more", call


def mirrored(call: Call) -> Call:
    return call.replaced([x.flip(-1) if x.is_floating_point() and x.dim() else x for x in call.tensors])
